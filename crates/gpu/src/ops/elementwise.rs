//! `Rescale`, `Clamp` and `GeGlu`. Each has a work-item for each value of its output.

use ninfer_program::{Bounds, Clamp, GeGlu, Rescale, Rows};

use crate::Kernel;
use crate::launch::ByValue;
use crate::plan::DevicePlan;

pub(super) fn rescale(plan: &mut DevicePlan<'_>, op: &Rescale, rows: Rows) {
    let rescale = plan.kernel(Kernel::Rescale);
    let input = plan.buffer(op.input);
    let output = plan.buffer(op.output);
    let weight = plan.floats(&op.weight);
    let bias = op.bias.as_ref().map(|bias| plan.floats(bias));
    plan.each_step(move |launcher, step| {
        launcher.launch_items(
            rescale,
            [output.width, step.rows(rows), 1],
            &[
                &input.memory,
                &input.stride(),
                &(input.width / output.width),
                &weight,
                &bias,
                &output.width,
                &output.memory,
                &output.stride(),
            ],
        )
    });
}

pub(super) fn clamp(plan: &mut DevicePlan<'_>, op: &Clamp, rows: Rows) {
    let clamp = plan.kernel(Kernel::Clamp);
    let buffer = plan.buffer(op.buffer);
    let (bounds, cap) = match &op.bounds {
        Bounds::Hard { low, high } => (Some(plan.floats(&[&low[..], &high[..]].concat())), 0.0),
        Bounds::Soft(cap) => (None, *cap),
    };
    plan.each_step(move |launcher, step| {
        launcher.launch_items(
            clamp,
            [buffer.width, step.rows(rows), 1],
            &[&bounds, &cap, &buffer.width, &buffer.memory, &buffer.stride()],
        )
    });
}

pub(super) fn geglu(plan: &mut DevicePlan<'_>, op: &GeGlu, rows: Rows) {
    let geglu = plan.kernel(Kernel::GeGlu);
    let (gate, gate_columns) = plan.columns(op.gate);
    let (up, up_columns) = plan.columns(op.up);
    let output = plan.buffer(op.output);
    plan.each_step(move |launcher, step| {
        launcher.launch_items(
            geglu,
            [output.width, step.rows(rows), 1],
            &[
                &gate,
                &ByValue(gate_columns),
                &up,
                &ByValue(up_columns),
                &output.width,
                &output.memory,
                &output.stride(),
            ],
        )
    });
}
