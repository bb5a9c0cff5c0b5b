//! `Embed`, `Gather` and the RMS norm.

use std::slice;
use std::sync::Arc;

use ninfer_program::{Embed, Gather, RmsNorm, Rows};

use crate::executor::Value;
use crate::packing::Packing;
use crate::plan::{Entry, Plan, Table};
use crate::sources::ROWS;

pub(super) fn kernel(plan: &mut Plan, name: &'static str) -> Entry {
    plan.kernel(&plan.variant(&ROWS, 256), name)
}

pub(super) fn embed(plan: &mut Plan, op: &Embed) {
    let (embed, step, output) = (kernel(plan, "embed"), plan.step, plan.buffer(op.output));
    for (weights, shard) in plan.weights(&Arc::new(Packing::stacked(slice::from_ref(&op.table), 1)))
    {
        plan.then(move |run| {
            let groups = [embed.groups(shard.chunks as usize), run.step.tokens, 1];
            run.launch(embed, groups, &[&weights, &Value(shard), &step, &output.width, &output.mem])
        });
    }
}

pub(super) fn gather(plan: &mut Plan, op: &Gather) {
    let (gather, step) = (kernel(plan, "gather"), plan.step);
    let (input, output) = (plan.buffer(op.input), plan.buffer(op.output));
    let quads = input.stride() / 4;
    plan.then(move |run| {
        let groups = [gather.groups(quads), run.step.picks, 1];
        run.launch(gather, groups, &[&input.mem, &step, &run.step.picks_start, &quads, &output.mem])
    });
}

/// Returns the normalised rows, which last until the next norm of this width.
pub(super) fn normalise(plan: &mut Plan, input: Table, rows: Rows, norm: &RmsNorm) -> Table {
    let output = plan.scratch_table("normalised", input.rows, input.width);
    let (normalise, weight) = (kernel(plan, "normalise"), plan.floats(&norm.weight));
    let (epsilon, quads) = (Value(norm.epsilon), input.stride() / 4);
    plan.then(move |run| {
        run.launch(
            normalise,
            [run.step.rows(rows), 1, 1],
            &[&input.mem, &weight, &epsilon, &input.width, &quads, &output.mem],
        )
    });
    output
}
