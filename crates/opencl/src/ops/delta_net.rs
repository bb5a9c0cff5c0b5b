//! `DeltaNet`.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{DeltaNet, HeadOrder};

use crate::executor::Value;
use crate::plan::Plan;
use crate::sources::DELTA_NET;
use crate::step::Step;

/// Entries of the state that one work-item keeps.
const RUN: usize = 16;
const GROUP: usize = 64;

/// `Net` of delta_net.cl.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Net {
    /// The fields from `key_heads` to `drafts`.
    sizes: [u32; 9],
    columns: [[u32; 2]; 4],
}

pub(super) fn delta_net(plan: &mut Plan, op: &DeltaNet) {
    let DeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = *op;
    let (step, output, channels) = (plan.step, plan.buffer(op.output), op.channels());
    let runs = key_dim.div_ceil(RUN).next_power_of_two();
    let head_groups = value_dim.div_ceil(GROUP / runs);
    let key_run = match op.head_order {
        HeadOrder::Grouped => value_heads / key_heads,
        HeadOrder::Tiled => 1,
    };

    // Its padding lies between the heads, so only nets of one shape can share it.
    let stride = (2 * key_heads * runs * RUN + value_heads * (value_dim + 2)).next_multiple_of(RUN);
    let (drafts, width) = (plan.capacity.drafts, op.journal_width());
    let rows = output.rows + plan.capacity.spans * drafts;
    let mixed = plan.scratch("convolved", &[stride, key_heads, key_dim], &[4, rows, stride]);
    let journal = plan.per_slot(4 * drafts * width);
    let history = plan.per_slot(4 * (op.taps() - 1) * channels);
    let states = plan.per_slot(4 * value_heads * head_groups * GROUP * RUN);

    let parts = [op.qkv, op.z, op.a, op.b];
    let [qkv, z, a, b] = parts.map(|part| plan.buffer(part.buffer).mem);
    let sizes =
        [key_heads, value_heads, key_dim, value_dim, key_run, runs, op.taps(), stride, drafts];
    let net = Value(Net {
        sizes: sizes.map(|size| size as u32),
        columns: parts.map(|part| plan.buffer(part.buffer).columns(part.start)),
    });
    let [taps, decay, dt_bias, weight] =
        [&op.convolution, &op.decay, &op.dt_bias, &op.norm.weight].map(|it| plan.floats(it));
    let (epsilon, output_stride, output) = (Value(op.norm.epsilon), output.stride(), output.mem);
    let variant = plan.variant(&DELTA_NET, GROUP);
    let [convolve, recur, norm] =
        ["convolve", "recur", "gated_norm"].map(|name| plan.kernel(&variant, name));

    plan.then(move |run| {
        let Step { tokens, spans, .. } = run.step;
        run.launch(
            convolve,
            [convolve.groups(width), spans, 1],
            &[&step, &tokens, &net, &qkv, &a, &b, &taps, &history, &journal, &mixed],
        )?;
        run.launch(
            recur,
            [head_groups, value_heads, spans],
            &[&step, &tokens, &net, &mixed, &decay, &dt_bias, &states, &output, &output_stride],
        )?;
        let groups = [value_heads, tokens, 1];
        run.launch(norm, groups, &[&net, &z, &weight, &epsilon, &output, &output_stride])
    });
}
