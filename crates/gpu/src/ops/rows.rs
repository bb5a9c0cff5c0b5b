//! `Embed`, `LoadEmbeds`, `Gather` and `Permute`.

use std::slice;
use std::sync::Arc;

use ninfer_program::{Embed, Gather, GatherRows, LoadEmbeds, Permute, Rows};

use crate::Kernel;
use crate::launch::ByValue;
use crate::packing::WeightPacking;
use crate::plan::DevicePlan;

pub(super) fn embed(plan: &mut DevicePlan<'_>, op: &Embed) {
    let embed = plan.kernel(Kernel::Embed(op.table.format()));
    let table = plan.step_table;
    let output = plan.buffer(op.output);
    let packing = Arc::new(WeightPacking::stacked(slice::from_ref(&op.table), 1));
    for (weights, shard) in plan.weights(&packing) {
        plan.each_step(move |launcher, step| {
            launcher.launch_items(
                embed,
                [shard.chunks(), step.tokens, 1],
                &[&weights, &ByValue(shard), &table, &output.width, &output.memory],
            )
        });
    }
}

pub(super) fn load_embeds(plan: &mut DevicePlan<'_>, op: &LoadEmbeds) {
    let output = plan.buffer(op.output);
    let columns = op.start..op.start + output.width;
    plan.each_step(move |launcher, step| {
        let mut first_row = 0;
        for span in step.spans {
            for embeds in span.input_embeds {
                let rows = embeds.values.chunks_exact(step.inputs.embeds_width);
                let rows = rows.map(|row| &row[columns.clone()]);
                output.write(&mut *launcher.queue, first_row + embeds.first, rows)?;
            }
            first_row += span.tokens.len();
        }
        Ok(())
    });
}

pub(super) fn gather(plan: &mut DevicePlan<'_>, op: &Gather) {
    let table = plan.step_table;
    let input = plan.buffer(op.input);
    let output = plan.buffer(op.output);
    match op.rows {
        GatherRows::Logits { group } => {
            let gather = plan.kernel(Kernel::GatherLogitRows);
            plan.each_step(move |launcher, step| {
                launcher.launch_items(
                    gather,
                    [input.width, group, step.logit_rows],
                    &[
                        &input.memory,
                        &input.stride(),
                        &table,
                        &step.requests_start(),
                        &input.width,
                        &group,
                        &output.memory,
                        &output.stride(),
                    ],
                )
            });
        }
        GatherRows::PreviousHidden => {
            let gather = plan.kernel(Kernel::GatherPrevious);
            let quads = input.stride() / 4;
            plan.each_step(move |launcher, step| {
                launcher.launch_items(
                    gather,
                    [quads, step.tokens, 1],
                    &[&input.memory, &table, &quads, &output.memory],
                )
            });
        }
    }
}

pub(super) fn permute(plan: &mut DevicePlan<'_>, op: &Permute, rows: Rows) {
    let permute = plan.kernel(Kernel::Permute);
    let input = plan.buffer(op.input);
    let output = plan.buffer(op.output);
    // Only the bits are copied, and the kernel reads them as integers again.
    let order = plan.floats(bytemuck::cast_slice(&op.order));
    plan.each_step(move |launcher, step| {
        launcher.launch_items(
            permute,
            [input.width, step.rows(rows), 1],
            &[&input.memory, &order, &input.width, &input.stride(), &output.memory],
        )
    });
}
