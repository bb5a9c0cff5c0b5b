//! `DeltaNet`.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{DeltaNet, HeadOrder, Stored};

use crate::Kernel;
use crate::launch::ByValue;
use crate::plan::{ColumnOffsets, DevicePlan};

/// Entries of the state that one work-item keeps.
const RUN: usize = 16;
const GROUP: usize = Kernel::RECUR_GROUP;
/// The rows of a span that one work-item convolves. Only the first such run reaches back to the
/// journal and the history, since it is longer than both together.
const CONVOLVED_ROWS: usize = 32;

/// The kernels' `DeltaNetArgument`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeltaNetArgument {
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
    key_run: u32,
    runs: u32,
    taps: u32,
    mixed_stride: u32,
    drafts: u32,
    qkv: ColumnOffsets,
    z: ColumnOffsets,
    a: ColumnOffsets,
    b: ColumnOffsets,
}

pub(super) fn delta_net(plan: &mut DevicePlan<'_>, op: &DeltaNet) {
    let DeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = *op;
    let table = plan.step_table;
    let output = plan.buffer(op.output);
    let drafts = plan.capacity.drafts;
    let width = op.journal_width();
    let runs = key_dim.div_ceil(RUN).next_power_of_two();
    let head_groups = value_dim.div_ceil(GROUP / runs);
    let key_run = match op.head_order {
        HeadOrder::Grouped => value_heads / key_heads,
        HeadOrder::Tiled => 1,
    };

    // A convolved row has padding between its heads, so only ops of one shape can share the memory.
    let stride = (2 * key_heads * runs * RUN + value_heads * (value_dim + 2)).next_multiple_of(RUN);
    let rows = output.rows + plan.capacity.spans * drafts;
    let mixed = plan.scratch("convolved", &[stride, key_heads, key_dim], &[4, rows, stride]);
    let journal = plan.pool(Stored::Slot, 4 * drafts * width);
    let history = plan.pool(Stored::Slot, 4 * (op.taps() - 1) * op.channels());
    let states = plan.pool(Stored::Slot, 4 * value_heads * head_groups * GROUP * RUN);

    let (qkv, qkv_columns) = plan.columns(op.qkv);
    let (z, z_columns) = plan.columns(op.z);
    let (a, a_columns) = plan.columns(op.a);
    let (b, b_columns) = plan.columns(op.b);
    let net = ByValue(DeltaNetArgument {
        key_heads: key_heads as u32,
        value_heads: value_heads as u32,
        key_dim: key_dim as u32,
        value_dim: value_dim as u32,
        key_run: key_run as u32,
        runs: runs as u32,
        taps: op.taps() as u32,
        mixed_stride: stride as u32,
        drafts: drafts as u32,
        qkv: qkv_columns,
        z: z_columns,
        a: a_columns,
        b: b_columns,
    });
    let taps = plan.floats(&op.convolution);
    let decay = plan.floats(&op.decay);
    let dt_bias = plan.floats(&op.dt_bias);
    let norm_weight = plan.floats(&op.norm.weight);
    let epsilon = op.norm.epsilon;

    let convolve = plan.kernel(Kernel::Convolve);
    let recur = plan.kernel(Kernel::Recur(runs));
    let gated_norm = plan.kernel(Kernel::GatedNorm);
    plan.each_step(move |launcher, step| {
        let tokens = step.tokens;
        let spans = step.spans.len();
        let rows = step.spans.iter().map(|span| span.accepted + span.tokens.len()).max();
        launcher.launch_items(
            convolve,
            [width, spans, rows.unwrap_or(0).div_ceil(CONVOLVED_ROWS)],
            &[&table, &tokens, &net, &qkv, &a, &b, &taps, &history, &journal, &mixed],
        )?;
        launcher.launch(
            recur,
            [head_groups, value_heads, spans],
            &[
                &table,
                &tokens,
                &net,
                &mixed,
                &decay,
                &dt_bias,
                &states,
                &output.memory,
                &output.stride(),
            ],
        )?;
        launcher.launch(
            gated_norm,
            [value_heads, tokens, 1],
            &[&net, &z, &norm_weight, &epsilon, &output.memory, &output.stride()],
        )
    });
}
