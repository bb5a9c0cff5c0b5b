//! A SwiGLU and the Linear that alone reads it. The first writes its results as the second's
//! panels, which saves a kernel and a trip through memory in single precision.

use ninfer_program::{Buffer, Epilogue, Linear, Op};

use super::layout::TILE_COLS;
use super::linear::{DeviceLinear, panel_bytes};
use super::products::gates_apart;
use super::{Loaded, Weights};
use crate::CudaError;
use crate::loader::Loader;
use crate::step::{DeviceOp, Step};

struct DeviceMlp {
    gated: DeviceLinear,
    down: DeviceLinear,
}

/// The first two of `ops`, if they are such a pair.
pub(crate) fn leading_mlp(ops: &[Op]) -> Option<[&Linear; 2]> {
    let [Op::Linear(gated), Op::Linear(down), later @ ..] = ops else { return None };
    let fits = gated.epilogue == Epilogue::SwiGlu
        && !gates_apart(gated)
        && !gates_apart(down)
        && gated.output_width().is_multiple_of(TILE_COLS)
        && down.input == gated.output
        && down.norm.is_none();
    (fits && !is_read(gated.output, later)).then_some([gated, down])
}

/// Whether `ops` may read what `buffer` now holds.
fn is_read(buffer: Buffer, ops: &[Op]) -> bool {
    for op in ops {
        let (inputs, replaced) = op.buffers();
        if inputs.contains(&buffer) || replaced == Some(buffer) {
            return inputs.contains(&buffer);
        }
    }
    false
}

impl Weights {
    pub(crate) fn mlp(&mut self, loader: &mut Loader, [gated, down]: [&Linear; 2]) -> Loaded {
        let handed_on = panel_bytes(loader, down);
        let gated = self.linear_after(loader, gated, handed_on)?;
        Ok(Box::new(DeviceMlp { gated, down: self.linear_after(loader, down, 0)? }))
    }
}

impl DeviceOp for DeviceMlp {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        // Quantising needs whole rows, which no block of the first op has.
        if self.gated.quantised(step).or(self.down.quantised(step)).is_some() {
            self.gated.launch(step)?;
            return self.down.launch(step);
        }
        self.gated.multiply(step, false, self.down.wanted_panels(step))?;
        self.down.multiply(step, true, None)
    }
}
