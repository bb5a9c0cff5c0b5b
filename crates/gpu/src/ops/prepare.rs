//! The input of some GEMMs: normalised, and in the form that each one's kernel reads in this step.

use ninfer_program::RmsNorm;

use super::gemm::Gemm;
use crate::launch::MemoryId;
use crate::plan::{DevicePlan, DeviceRows};
use crate::{CHUNK, InputForm, Kernel};

/// Where the rows are in each form that a step can need. They last until the next [`prepare`].
#[derive(Clone, Copy)]
pub(super) struct PreparedRows([Option<MemoryId>; InputForm::ALL.len()]);

impl PreparedRows {
    pub(super) fn memory(self, form: InputForm) -> MemoryId {
        self.0[form as usize].expect("the GEMM is among those that it was prepared for")
    }
}

pub(super) fn prepare(
    plan: &mut DevicePlan<'_>,
    input: DeviceRows,
    norm: Option<&RmsNorm>,
    readers: &[&Gemm],
) -> PreparedRows {
    let readers: Vec<_> = readers.iter().flat_map(|gemm| gemm.tilings()).collect();
    let chunks = input.stride() / CHUNK;
    let mut prepared = PreparedRows(Default::default());
    // The forms that need a kernel. Floats are last, since the kernel of any other also writes them.
    let mut kernels = Vec::new();
    for form in InputForm::ALL.into_iter().rev() {
        if !readers.iter().any(|reader| reader.may_read(form)) {
            continue;
        }
        let memory = match form {
            InputForm::Floats if norm.is_none() => input.memory,
            InputForm::Floats => plan.scratch_rows("normalised", input.rows, input.width).memory,
            _ => plan.scratch("input", &[form as usize], &[input.rows, form.row_bytes(chunks)]),
        };
        prepared.0[form as usize] = Some(memory);
        if memory != input.memory {
            kernels.push((form, plan.kernel(Kernel::Prepare(form))));
        }
    }

    let weight = norm.map(|norm| plan.floats(&norm.weight));
    let epsilon = norm.map_or(0.0, |norm| norm.epsilon);
    plan.each_step(move |launcher, step| {
        let is_read = |form| readers.iter().any(|reader| reader.shape(step).input == form);
        let rows = readers[0].input_rows(step);
        let mut floats = (weight.is_some() && is_read(InputForm::Floats))
            .then(|| prepared.memory(InputForm::Floats));
        for &(form, kernel) in &kernels {
            let packed = (form != InputForm::Floats).then(|| prepared.memory(form));
            if !is_read(form) || packed.or(floats).is_none() {
                continue;
            }
            // Groups can share a row where no value depends on all of it.
            let is_local = weight.is_none() && form != InputForm::HalfRows;
            let parts = if is_local { launcher.tuning.groups(chunks) } else { 1 };
            launcher.launch(
                kernel,
                [rows, parts, 1],
                &[&input.memory, &weight, &epsilon, &input.width, &parts, &floats.take(), &packed],
            )?;
        }
        Ok(())
    });
    prepared
}
