//! A program's ops, with their memory assigned.

use std::collections::BTreeMap;

use ninfer_program::{Buffer, Capacity, Gather, GatherRows, Op, Pass, Program, Rows, StepRules};

use crate::CudaError;
use crate::driver::Kernel;
use crate::experts::experts;
use crate::loader::Loader;
use crate::matmul::{Weights, leading_mlp};
use crate::ops::{self, Selector, Slots};
use crate::spill::Pool;
use crate::step::{DeviceOp, Step};
use crate::tables::Layout;

pub(crate) struct Lowered {
    /// The main pass, and any draft pass.
    passes: Vec<LoweredPass>,
    /// The KV caches, by the index of the op that owns each.
    pub(crate) caches: BTreeMap<usize, Pool>,
    pub(crate) slots: Slots,
    pub(crate) pause: Kernel,
    pub(crate) layout: Layout,
    pub(crate) capacity: Capacity,
    pub(crate) rules: StepRules,
}

pub(crate) struct LoweredPass {
    /// Each op but the last, with the kind of rows that it writes.
    ops: Vec<(Rows, Box<dyn DeviceOp>)>,
    pub(crate) selector: Selector,
}

impl Lowered {
    pub(crate) fn new(program: &Program, loader: &mut Loader) -> Result<Self, CudaError> {
        let capacity = loader.capacity;
        let parts_wanted = ops::parts_wanted(program, capacity.kv, loader.card);
        let start = loader.alloc(Layout::most_words(&capacity, parts_wanted).saturating_mul(4));
        let mut lowered = Self {
            passes: Vec::new(),
            caches: BTreeMap::new(),
            slots: Slots::new(program, loader),
            pause: loader.kernel("pause", "pause_card")?,
            layout: Layout { start, parts_wanted },
            capacity,
            rules: StepRules::new(program, &capacity),
        };
        let mut weights = Weights::default();
        lowered.add_pass(program, Pass::Main, loader, &mut weights)?;
        if program.has_mtp_pass() {
            lowered.add_pass(program, Pass::Mtp, loader, &mut weights)?;
        }
        Ok(lowered)
    }

    pub(crate) fn pass(&self, pass: Pass) -> &LoweredPass {
        &self.passes[usize::from(pass == Pass::Mtp)]
    }

    pub(crate) fn has_draft_pass(&self) -> bool {
        self.passes.len() > 1
    }

    fn add_pass(
        &mut self,
        program: &Program,
        pass: Pass,
        loader: &mut Loader,
        weights: &mut Weights,
    ) -> Result<(), CudaError> {
        let rows = |buffer| program.shape(buffer).rows;
        let (mut lowered, mut indices) = (Vec::new(), program.pass(pass));
        while let Some(index) = indices.next() {
            let mlp = leading_mlp(&program.ops()[index..]);
            if let Some(pair) = mlp.filter(|[gated, _]| !is_recalled(program, gated.output)) {
                lowered.push((rows(pair[0].output), weights.mlp(loader, pair)?));
                indices.next();
                continue;
            }
            let op = &program.ops()[index];
            lowered.push(match op {
                Op::Embed(op) => (Rows::Tokens, weights.embed(loader, op)?),
                Op::LoadEmbeds(op) => {
                    (Rows::Tokens, ops::feed(loader, op, program.input_embeds_width()))
                }
                Op::Norm(op) => (rows(op.input), ops::norm(loader, op)?),
                Op::Linear(op) => (rows(op.output), weights.linear(loader, op)?),
                Op::Experts(op) => (Rows::Tokens, experts(loader, op, weights)?),
                Op::Attention(op) => {
                    let owner = self.caches.entry(program.cache_owner(index));
                    let cache = *owner.or_insert_with(|| ops::cache(loader, op));
                    (Rows::Tokens, ops::attention(loader, op, cache, self.layout.parts_wanted)?)
                }
                Op::DeltaNet(op) => (Rows::Tokens, ops::delta_net(loader, op, &mut self.slots)?),
                Op::Gather(op) => (rows(op.output), ops::gather(loader, op)?),
                Op::Select(op) => {
                    self.passes
                        .push(LoweredPass { ops: lowered, selector: Selector::new(loader, op)? });
                    break;
                }
            });
            if let Op::Linear(op) = op {
                lowered.extend(ops::gelu(loader, op)?.map(|gelu| (rows(op.output), gelu)));
            }
        }
        Ok(())
    }
}

/// Whether a later step reads what a step leaves in `buffer`.
fn is_recalled(program: &Program, buffer: Buffer) -> bool {
    program.ops()[program.pass(Pass::Mtp)].iter().any(
        |op| matches!(*op, Op::Gather(Gather { input, rows: GatherRows::PreviousHidden, .. }) if input == buffer),
    )
}

impl LoweredPass {
    pub(crate) fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let mut needed = self.ops.iter().filter(|(rows, _)| step.rows(*rows) > 0);
        needed.try_for_each(|(_, op)| op.launch(step))
    }
}
