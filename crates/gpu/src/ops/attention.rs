//! `Attention`: append to the KV cache, attend over KV splits, and merge the splits.
//!
//! One head's part of a page is a *block*: quads of four codes, and then each group's scales for the
//! page's positions. Keys are ordered by quad and values by position, which is how work-items lie
//! over them.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Attention, AttentionMask, KvFormat, PAGE_TOKENS};

use super::query_tiles::QueryTiling;
use crate::launch::ByValue;
use crate::plan::{ColumnOffsets, DevicePlan, product};
use crate::step::StepTable;
use crate::{HeadShape, Kernel};

/// The most KV splits: groups that share one query's pages.
const MOST_SPLITS: usize = 128;
/// The epsilon that stands for no norm.
const NO_NORM: f32 = -1.0;

/// The kernels' `KvBlockLayout`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KvBlockLayout {
    format: u32,
    block_bytes: u32,
    scales: u32,
}

impl KvBlockLayout {
    fn new(format: KvFormat, dim: usize) -> Self {
        let (quad_bytes, scale_bytes) = match format {
            KvFormat::Bf16 => (8, 0),
            KvFormat::Int8 | KvFormat::Fp8 => (4, 2),
            KvFormat::Nvfp4 => (2, 1),
        };
        let scales = PAGE_TOKENS * dim.div_ceil(4) * quad_bytes;
        let block_bytes = scales + PAGE_TOKENS * dim.div_ceil(format.group()) * scale_bytes;
        Self { format: format as u32, block_bytes: block_bytes as u32, scales: scales as u32 }
    }
}

/// The kernels' `LOOKS_`: how far ahead of itself a token sees.
#[derive(Clone, Copy)]
enum Lookahead {
    None,
    ToEndOfEmbeds,
    ToEndOfSpan,
}

/// The kernels' `HeadsArgument`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HeadsArgument {
    heads: u32,
    gqa_ratio: u32,
    dim: u32,
    first_kv_head: u32,
    kv_heads: u32,
    lookahead: u32,
    /// Zero without one.
    window: u32,
    keys: KvBlockLayout,
    values: KvBlockLayout,
}

/// The kernels' `AppendArgument`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AppendArgument {
    /// Of the query, the key and the value.
    columns: [ColumnOffsets; 3],
    /// Of their norms.
    epsilons: [f32; 3],
    pairs: u32,
    amplitude: f32,
    scale: f32,
    growth_beta: f32,
    growth_period: u32,
}

/// The weights of the query's, the key's and the value's norm, and then each RoPE pair's frequency
/// and axis.
fn append_constants(op: &Attention) -> Vec<f32> {
    let mut constants = Vec::new();
    for norm in [&op.query_norm, &op.key_norm, &op.value_norm] {
        match norm {
            Some(norm) => constants.extend_from_slice(&norm.weight),
            None => constants.resize(constants.len() + op.head_dim, 1.0),
        }
    }
    for (pair, &frequency) in op.rope.frequencies.iter().enumerate() {
        constants.extend([frequency, op.rope.axis(pair) as f32]);
    }
    constants
}

/// `owner` is the op whose cache this one uses.
pub(super) fn attention(plan: &mut DevicePlan<'_>, op: &Attention, owner: usize) {
    let Attention { heads, kv_heads, head_dim: dim, .. } = *op;
    let capacity = plan.capacity;
    let table = plan.step_table;
    let gqa_ratio = heads / kv_heads;
    let quads = dim.div_ceil(4);
    let shape = HeadShape { quads, keys: capacity.kv.keys(), values: capacity.kv.values() };
    let key_layout = KvBlockLayout::new(shape.keys, dim);
    let value_layout = KvBlockLayout::new(shape.values, dim);
    let append = plan.kernel(Kernel::Append(shape));
    let tiling = QueryTiling::new(plan, shape, gqa_ratio);
    let merge = plan.kernel(Kernel::MergeSplits);

    // With another op's keys and values, only the queries have groups.
    let appended_heads = gqa_ratio + op.appended().map_or(0, |own| own.len());
    let [key, value] = op.appended().unwrap_or([op.query; 2]);
    let sources = [op.query, key, value].map(|part| plan.columns(part));
    let [query, key, value] = sources.map(|(memory, _)| memory);
    let constants = plan.floats(&append_constants(op));
    let norms = [&op.query_norm, &op.key_norm, &op.value_norm];
    let inputs = ByValue(AppendArgument {
        columns: sources.map(|(_, columns)| columns),
        epsilons: norms.map(|norm| norm.as_ref().map_or(NO_NORM, |norm| norm.epsilon)),
        pairs: op.rope.frequencies.len() as u32,
        amplitude: op.rope.amplitude,
        scale: op.scale,
        growth_beta: op.query_growth.map_or(0.0, |growth| growth.beta),
        growth_period: op.query_growth.map_or(1, |growth| saturated(growth.period)),
    });

    // Each token has a partial result for each of its splits.
    let partial_rows = capacity.tokens.max(2 * MOST_SPLITS);
    let queries = plan.scratch("queries", &[], &[16, quads, heads, capacity.tokens]);
    let sums = plan.scratch("attention's sums", &[], &[16, quads, heads, partial_rows]);
    let scales = plan.scratch("attention's scales", &[], &[8, heads, partial_rows]);
    let busy_groups = plan.tuning.busy_groups;
    let window_pages = op.mask.window().map_or(usize::MAX, |size| size / PAGE_TOKENS + 2);
    let seen_pages = move |step: &StepTable<'_>| step.most_pages.min(window_pages);
    let kv_splits = move |step: &StepTable<'_>| {
        let tiles = tiling.count(step);
        let room = MOST_SPLITS.min(partial_rows / step.tokens);
        busy_groups.div_ceil(kv_heads * tiles).min(seen_pages(step)).min(room)
    };
    let lookahead = match op.mask {
        AttentionMask::Bidirectional => Lookahead::ToEndOfSpan,
        _ if op.bidirectional_embeds => Lookahead::ToEndOfEmbeds,
        _ => Lookahead::None,
    };

    // A cache that is past the device's largest allocation is cut by KV heads.
    let key_bytes = key_layout.block_bytes as usize;
    let value_bytes = value_layout.block_bytes as usize;
    let head_bytes = product(&[plan.places(op.stored()), key_bytes.max(value_bytes)]);
    for held in plan.split(kv_heads, head_bytes, 0) {
        let count = held.len();
        let [keys, values] =
            plan.kv_cache(owner, held.start, op.stored(), [count * key_bytes, count * value_bytes]);
        let shape = ByValue(HeadsArgument {
            heads: heads as u32,
            gqa_ratio: gqa_ratio as u32,
            dim: dim as u32,
            first_kv_head: held.start as u32,
            kv_heads: count as u32,
            lookahead: lookahead as u32,
            window: op.mask.window().map_or(0, saturated),
            keys: key_layout,
            values: value_layout,
        });
        plan.each_step(move |launcher, step| {
            launcher.launch(
                append,
                [step.tokens, appended_heads, count],
                &[
                    &table, &shape, &inputs, &query, &key, &value, &constants, &queries, &keys,
                    &values,
                ],
            )?;
            let splits = kv_splits(step);
            for (kernel, tile_queries, tiles) in tiling.runs(step) {
                let work = product(&[2 * tile_queries, count, dim, seen_pages(step), PAGE_TOKENS]);
                launcher.in_short_runs(tiles.len(), work, |launcher, first, groups| {
                    let first = tiles.start + first;
                    launcher.launch(
                        kernel,
                        [groups, count, splits],
                        &[
                            &table, &shape, &first, &splits, &queries, &keys, &values, &sums,
                            &scales,
                        ],
                    )
                })?;
            }
            Ok(())
        });
    }

    let sinks = op.sinks.as_ref().map(|sinks| plan.floats(sinks));
    let (gate, gate_columns) = op.gate.map(|gate| plan.columns(gate)).unzip();
    let gate_columns = ByValue(gate_columns.unwrap_or_default());
    let output = plan.buffer(op.output);
    plan.each_step(move |launcher, step| {
        launcher.launch(
            merge,
            [step.tokens, heads, 1],
            &[
                &sums,
                &scales,
                &kv_splits(step),
                &heads,
                &dim,
                &sinks,
                &gate,
                &gate_columns,
                &output.memory,
                &output.stride(),
            ],
        )
    });
}

/// A number of positions. No sequence reaches the largest.
fn saturated(positions: usize) -> u32 {
    positions.try_into().unwrap_or(u32::MAX)
}
