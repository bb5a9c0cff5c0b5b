//! Turns each op into allocations and launches.

mod attention;
mod delta_net;
mod elementwise;
mod experts;
mod gemm;
mod linear;
mod norms;
mod prepare;
mod query_tiles;
mod rows;
mod select;

use ninfer_program::{Capacity, Error, Op, Pass, Program};
pub(crate) use select::PendingOutputs;
use select::SelectPlan;

use crate::Device;
use crate::launch::Launcher;
use crate::plan::{DevicePlan, Enqueue};
use crate::step::{PassInputs, StepTable};

pub(crate) struct ProgramPlan<'a> {
    /// The allocations and kernels, which the passes share.
    pub(crate) resources: DevicePlan<'a>,
    pub(crate) main: PassPlan,
    pub(crate) mtp: Option<PassPlan>,
}

/// What a step of one pass queues.
pub(crate) struct PassPlan {
    pub(crate) inputs: PassInputs,
    enqueues: Vec<Enqueue>,
    /// A stage that is not the last has none.
    selector: Option<SelectPlan>,
}

pub(crate) fn plan<'a>(
    device: &'a dyn Device,
    program: &Program,
    capacity: &Capacity,
) -> ProgramPlan<'a> {
    let mut resources = DevicePlan::new(device, program, capacity);
    let main = PassPlan::new(&mut resources, program, Pass::Main);
    let mtp = program.has_mtp_pass().then(|| PassPlan::new(&mut resources, program, Pass::Mtp));
    ProgramPlan { resources, main, mtp }
}

impl PassPlan {
    fn new(plan: &mut DevicePlan<'_>, program: &Program, pass: Pass) -> Self {
        let rows_of = |buffer| program.shape(buffer).rows;
        let mut selector = None;
        let mut has_window = false;
        for index in program.pass(pass) {
            match &program.ops()[index] {
                Op::Embed(op) => rows::embed(plan, op),
                Op::LoadEmbeds(op) => rows::load_embeds(plan, op),
                Op::Permute(op) => rows::permute(plan, op, rows_of(op.input)),
                Op::Gather(op) => rows::gather(plan, op),
                Op::Linear(op) => linear::linear(plan, op, rows_of(op.input)),
                Op::Attention(op) => {
                    has_window |= op.mask.window().is_some();
                    attention::attention(plan, op, program.cache_owner(index));
                }
                Op::DeltaNet(op) => delta_net::delta_net(plan, op),
                Op::Experts(op) => experts::experts(plan, op),
                Op::Norm(op) => norms::norm(plan, op, rows_of(op.input)),
                Op::AddNorm(op) => norms::add_norm(plan, op),
                Op::Rescale(op) => elementwise::rescale(plan, op, rows_of(op.input)),
                Op::Clamp(op) => elementwise::clamp(plan, op, rows_of(op.buffer)),
                Op::GeGlu(op) => elementwise::geglu(plan, op, rows_of(op.output)),
                Op::Select(op) => selector = Some(SelectPlan::new(plan, op)),
                // The host writes and reads their buffers between steps.
                Op::Receive(_) | Op::Emit(_) => {}
            }
        }
        Self {
            inputs: PassInputs { embeds_width: program.input_embeds_width().max(1), has_window },
            enqueues: std::mem::take(&mut plan.enqueues),
            selector,
        }
    }

    /// Queues the whole step, and says where its outputs will be.
    pub(crate) fn enqueue(
        &self,
        launcher: &mut Launcher,
        step: &StepTable<'_>,
    ) -> Result<Option<PendingOutputs>, Error> {
        for enqueue in &self.enqueues {
            enqueue(launcher, step)?;
        }
        self.selector.map(|selector| selector.enqueue(launcher, step)).transpose()
    }
}
