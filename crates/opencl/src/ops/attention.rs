//! `Attention`.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Attention, AttentionMask, Columns, KvFormat, PAGE_TOKENS, RmsNorm};

use crate::executor::Value;
use crate::plan::{Plan, product};
use crate::sources::ATTENTION;
use crate::step::Step;

/// `QUERIES` of attention.cl.
const TILE_QUERIES: usize = 8;
/// The most groups that share one query's pages.
const MOST_SPLITS: usize = 128;
/// Groups for each compute unit, short of which pages are split.
const GROUPS_PER_UNIT: usize = 8;
/// About the most multiplications in one launch. A GPU that draws the desktop is reset if a kernel
/// takes too long, and a large picture is one step.
const LAUNCH_WORK: usize = 1 << 36;

/// `Cache` of kv.h.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Cache {
    format: u32,
    block_bytes: u32,
    scales: u32,
}

impl Cache {
    fn new(format: KvFormat, dim: usize) -> Self {
        let (number, quad_bytes, scale_bytes) = match format {
            KvFormat::Bf16 => (0, 8, 0),
            KvFormat::Int8 => (1, 4, 2),
            KvFormat::Fp8 => (2, 4, 2),
            KvFormat::Nvfp4 => (3, 2, 1),
        };
        let scales = PAGE_TOKENS * dim.div_ceil(4) * quad_bytes;
        let block_bytes = scales + PAGE_TOKENS * dim.div_ceil(format.group()) * scale_bytes;
        Self { format: number, block_bytes: block_bytes as u32, scales: scales as u32 }
    }
}

/// `Heads` of attention.cl.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Heads {
    heads: u32,
    sharing: u32,
    dim: u32,
    quads: u32,
    first_kv_head: u32,
    kv_heads: u32,
    whole: u32,
    caches: [Cache; 2],
}

/// `Inputs` of attention.cl.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Inputs {
    columns: [[u32; 2]; 3],
    epsilons: [f32; 2],
    pairs: u32,
    amplitude: f32,
}

/// `owner` is the op whose cache this one uses.
pub(super) fn attention(plan: &mut Plan, op: &Attention, owner: usize) {
    let Attention { heads, kv_heads, head_dim: dim, .. } = *op;
    let (capacity, step, output) = (plan.capacity, plan.step, plan.buffer(op.output));
    let (sharing, quads) = (heads / kv_heads, dim.div_ceil(4));
    let caches = [capacity.kv.keys(), capacity.kv.values()].map(|format| Cache::new(format, dim));
    let variant = (plan.variant(&ATTENTION, PAGE_TOKENS))
        .define_if(plan.tuning.gpu, "KEYS", caches[0].format)
        .define_if(plan.tuning.gpu, "VALUES", caches[1].format);
    let [append, attend, join] =
        ["append", "attend", "join_splits"].map(|name| plan.kernel(&variant, name));

    let parts = [op.query, op.key, op.value];
    let columns = |plan: &Plan, part: Columns| plan.buffer(part.buffer).columns(part.start);
    let [query, key, value] = parts.map(|part| plan.buffer(part.buffer).mem);
    let norms = [&op.query_norm, &op.key_norm].map(Option::as_ref);
    let [query_norm, key_norm] = norms.map(|norm| norm.map(|norm| plan.floats(&norm.weight)));
    let pairs = op.rope.frequencies.iter().enumerate();
    let turns = pairs.flat_map(|(pair, &frequency)| [frequency, op.rope.axis(pair) as f32]);
    let turns = plan.floats(&turns.collect::<Vec<_>>());
    let inputs = Inputs {
        columns: parts.map(|part| columns(plan, part)),
        epsilons: norms.map(|norm| norm.map_or(1.0, |norm: &RmsNorm| norm.epsilon)),
        pairs: op.rope.frequencies.len() as u32,
        amplitude: op.rope.amplitude,
    };

    let partial_rows = capacity.tokens.max(2 * MOST_SPLITS);
    let queries = plan.scratch("queries", &[], &[16, quads, heads, capacity.tokens]);
    let sums = plan.scratch("attention's sums", &[], &[16, quads, heads, partial_rows]);
    let scales = plan.scratch("attention's scales", &[], &[8, heads, partial_rows]);
    let wanted_groups = GROUPS_PER_UNIT * plan.tuning.compute_units;
    let splits = move |step: &Step| {
        let groups = kv_heads * (step.tokens * sharing).div_ceil(TILE_QUERIES).max(step.spans);
        let room = MOST_SPLITS.min(partial_rows / step.tokens);
        wanted_groups.div_ceil(groups).min(step.most_pages).min(room)
    };

    let block_bytes = caches.map(|cache| cache.block_bytes as usize);
    let head_bytes = product(&[capacity.pages, block_bytes[0].max(block_bytes[1])]);
    for held in plan.split(kv_heads, head_bytes) {
        let count = held.len();
        let [keys, values] = plan.cache(owner, held.start, block_bytes.map(|bytes| count * bytes));
        let shape = Value(Heads {
            heads: heads as u32,
            sharing: sharing as u32,
            dim: dim as u32,
            quads: quads as u32,
            first_kv_head: held.start as u32,
            kv_heads: count as u32,
            whole: (op.mask == AttentionMask::Bidirectional).into(),
            caches,
        });
        plan.then(move |run| {
            run.launch(
                append,
                [run.step.tokens, 2 + sharing, count],
                &[
                    &step,
                    &shape,
                    &Value(inputs),
                    &query,
                    &key,
                    &value,
                    &query_norm,
                    &key_norm,
                    &turns,
                    &queries,
                    &keys,
                    &values,
                ],
            )?;
            let tile_work = 2 * TILE_QUERIES * count * dim * run.step.most_pages * PAGE_TOKENS;
            let tiles = run.step.tokens * sharing.div_ceil(TILE_QUERIES);
            let each = LAUNCH_WORK.div_ceil(tile_work);
            (0..tiles).step_by(each).try_for_each(|first| {
                run.launch(
                    attend,
                    [each.min(tiles - first), count, splits(&run.step)],
                    &[&step, &shape, &first, &queries, &keys, &values, &sums, &scales],
                )
            })
        });
    }

    let gate = op.gate.map(|gate| plan.buffer(gate.buffer).mem);
    let gate_columns = Value(op.gate.map_or([0; 2], |gate| columns(plan, gate)));
    plan.then(move |run| {
        let (splits, stride) = (splits(&run.step), output.stride());
        run.launch(
            join,
            [join.groups(dim), heads, run.step.tokens],
            &[&sums, &scales, &splits, &dim, &gate, &gate_columns, &output.mem, &stride],
        )
    });
}
