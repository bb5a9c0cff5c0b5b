//! `Embed`, `LoadEmbeds`, `Gather` and the norms.

use std::slice;
use std::sync::Arc;

use ninfer_program::{Embed, Gather, GatherRows, LoadEmbeds, Norm, RmsNorm, Rows};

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

pub(super) fn feed(plan: &mut Plan, op: &LoadEmbeds, given_width: usize) {
    let output = plan.buffer(op.output);
    let columns = [op.start, output.width, given_width];
    plan.then(move |run| {
        let mut first = 0;
        for span in run.spans {
            for given in span.input_embeds {
                let rows = [first + given.first, output.stride()];
                run.queue().write_rows(run.memory(output.mem), rows, given.values, columns)?;
            }
            first += span.tokens.len();
        }
        Ok(())
    });
}

pub(super) fn gather(plan: &mut Plan, op: &Gather) {
    let (step, input, output) = (plan.step, plan.buffer(op.input), plan.buffer(op.output));
    let GatherRows::Logits { group } = op.rows else {
        let (recall, quads) = (kernel(plan, "recall"), input.stride() / 4);
        return plan.then(move |run| {
            let groups = [recall.groups(quads), run.step.tokens, 1];
            run.launch(recall, groups, &[&input.mem, &step, &quads, &output.mem])
        });
    };
    let (gather, [from, to]) = (kernel(plan, "gather"), [input, output].map(Table::stride));
    plan.then(move |run| {
        run.launch(
            gather,
            [gather.groups(input.width), group, run.step.picks],
            &[&input.mem, &from, &step, &run.step.picks_start, &input.width, &output.mem, &to],
        )
    });
}

pub(super) fn norm(plan: &mut Plan, op: &Norm, rows: Rows) {
    let (input, output) = (plan.buffer(op.input), plan.buffer(op.output.buffer));
    let (norm, weight) = (kernel(plan, "norm"), plan.floats(&op.norm.weight));
    let bias = op.bias.as_ref().map(|bias| plan.floats(bias));
    let (centred, epsilon) = (usize::from(op.centred), Value(op.norm.epsilon));
    let columns = Value(output.columns(op.output.start));
    plan.then(move |run| {
        run.launch(
            norm,
            [run.step.rows(rows), 1, 1],
            &[
                &input.mem,
                &input.stride(),
                &input.width,
                &centred,
                &weight,
                &bias,
                &epsilon,
                &output.mem,
                &columns,
            ],
        )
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
