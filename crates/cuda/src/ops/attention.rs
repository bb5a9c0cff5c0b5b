//! Launches kernels/cuda/attention.

use ninfer_program::{Attention, AttentionMask, KvDtype, KvFormat, Op, PAGE_TOKENS, Program};

use super::rotor;
use crate::CudaError;
use crate::driver::{Kernel, Ptr};
use crate::families::Family;
use crate::launch::{Card, Launch};
use crate::loader::{Loader, View};
use crate::spill::Pool;
use crate::step::{DeviceOp, Step};
use crate::tables::{BRIEF_TOKENS, CHUNK_TOKENS, PartsWanted, SpanRecord};

/// The query heads that one decode block serves.
const DECODE_HEADS: usize = 8;
/// The pairs of token and query head that one prefill block serves.
const PREFILL_ROWS: u32 = 128;
/// A prefill block's start and end take about as long as this many pages.
const BLOCK_OVERHEAD_PAGES: u32 = 4;
/// Prefill's splits fill the card at most this many times.
const SPLIT_WAVES: u32 = 3;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Parameters {
    query: View,
    key: View,
    value: View,
    gate: View,
    output: View,
    turns: Ptr,
    cache: Ptr,
    /// Prefill's rotated queries, in BF16.
    queries: Ptr,
    /// Each part's or split's unnormalised result.
    partial_values: Ptr,
    /// Each part's or split's largest score and sum of weights.
    partial_sums: Ptr,
    coordinates: Ptr,
    spans: Ptr,
    /// Parts of brief spans, or chunks of long ones.
    pieces: Ptr,
    pages: Ptr,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    /// The head size that the kernels and the cache use.
    width: u32,
    key_format: u32,
    value_format: u32,
    query_epsilon: f32,
    key_epsilon: f32,
    /// Zero with brief spans.
    splits: u32,
    /// Zero with long spans.
    longest: u32,
    merge_slices: u32,
    sees_span: u32,
}

struct DeviceAttention {
    decode: Kernel,
    merge: Kernel,
    append: Kernel,
    prefill: Kernel,
    /// Whether `prefill` is that of prefill_fp4.cu.
    fp4: bool,
    parameters: Parameters,
    decode_blocks: u32,
    /// How many heads' partial results prefill has room for.
    partial_rows: u32,
    card: Card,
}

/// The blocks that one part of a decode step takes.
fn decode_blocks(op: &Attention) -> usize {
    op.kv_heads * (op.heads / op.kv_heads).div_ceil(DECODE_HEADS)
}

/// The numbers of parts that fill the card with blocks once.
pub(crate) fn parts_wanted(program: &Program, kv: KvDtype, card: &Card) -> PartsWanted {
    // One block on each multiprocessor keeps the memory busy, and leaves room for the kernels before
    // and after. Packed pages take decode more work for each byte.
    let residents = if kv == KvDtype::Bf16 { 1 } else { 2 };
    let filling = |places: usize, blocks: fn(&Attention) -> usize| {
        let blocks = program.ops().iter().filter_map(|op| match op {
            Op::Attention(op) => Some(blocks(op)),
            _ => None,
        });
        blocks.max().map_or(0, |blocks| places / blocks)
    };
    let places = card.multiprocessors as usize;
    PartsWanted {
        single: filling(residents * places, decode_blocks),
        several: filling(places, |op| op.kv_heads),
    }
}

/// `Format` of cache.cuh.
fn format_number(format: KvFormat) -> u32 {
    match format {
        KvFormat::Bf16 => 0,
        KvFormat::Int8 => 1,
        KvFormat::Fp8 => 2,
        KvFormat::Nvfp4 => 3,
    }
}

/// The head size that the kernels and the cache use.
fn width(op: &Attention) -> usize {
    op.head_dim.next_power_of_two().max(64)
}

/// Allocates the op's pages.
pub(crate) fn cache(loader: &mut Loader, op: &Attention) -> Pool {
    let (kv, width) = (loader.capacity.kv, width(op));
    let position_bytes = kv.keys().head_bytes(width) + kv.values().head_bytes(width);
    Pool::new(loader, loader.capacity.pages, op.kv_heads * PAGE_TOKENS * position_bytes)
}

pub(crate) fn attention(
    loader: &mut Loader,
    op: &Attention,
    cache: Pool,
    parts_wanted: PartsWanted,
) -> Result<Box<dyn DeviceOp>, CudaError> {
    let (capacity, card) = (loader.capacity, *loader.card);
    let (kv, width) = (capacity.kv, width(op));

    let prefill_rows = (SPLIT_WAVES * card.multiprocessors * PREFILL_ROWS) as usize;
    let brief_rows =
        |longest| parts_wanted.count(capacity.spans, longest).saturating_mul(longest * op.heads);
    let partial_rows = prefill_rows.max(brief_rows(1)).max(brief_rows(BRIEF_TOKENS));
    let [queries, partial_values, partial_sums] = loader.scratch_parts([
        capacity.tokens.saturating_mul(2 * op.heads * width),
        partial_rows.saturating_mul(4 * width),
        partial_rows.saturating_mul(8),
    ]);
    let parameters = Parameters {
        query: loader.view(op.query),
        key: loader.view(op.key),
        value: loader.view(op.value),
        gate: op.gate.map(|gate| loader.view(gate)).unwrap_or_default(),
        output: loader.view(op.output.columns(0)),
        turns: loader.constant(&rotor::turns(op, width))?,
        cache: cache.start,
        queries,
        partial_values,
        partial_sums,
        heads: op.heads as u32,
        kv_heads: op.kv_heads as u32,
        head_dim: op.head_dim as u32,
        width: width as u32,
        key_format: format_number(kv.keys()),
        value_format: format_number(kv.values()),
        query_epsilon: rotor::epsilon(op.query_norm.as_ref()),
        key_epsilon: rotor::epsilon(op.key_norm.as_ref()),
        sees_span: u32::from(op.mask == AttentionMask::Bidirectional),
        ..Parameters::default()
    };
    let storage = if kv.keys() == KvFormat::Bf16 { "bf16" } else { "packed" };
    let fp4 = kv == KvDtype::Nvfp4 && card.families.has(Family::Fp4Attention);
    let (unit, storage) =
        if fp4 { ("attention-prefill-fp4", "fp4") } else { ("attention-prefill", storage) };
    Ok(Box::new(DeviceAttention {
        decode: loader.kernel("attention-decode", &format!("attention_decode_{kv}_{width}"))?,
        merge: loader.kernel("attention-merge", "attention_merge")?,
        append: loader.kernel("attention-append", &format!("attention_append_{width}"))?,
        prefill: loader.kernel(unit, &format!("attention_prefill_{storage}_{width}"))?,
        fp4,
        parameters,
        decode_blocks: decode_blocks(op) as u32,
        partial_rows: prefill_rows as u32,
        card,
    }))
}

impl DeviceAttention {
    /// Spans of a few tokens take the prefill kernel, which reads the cache once for all of them.
    fn launch_briefs(&self, step: &Step, parameters: Parameters) -> Result<(), CudaError> {
        let Parameters { heads, kv_heads, width, .. } = parameters;
        let (briefs, parts) = (step.tables.briefs, step.tables.parts);
        let longest = step.tables.shape.longest;
        let parameters = Parameters { spans: briefs.ptr, pieces: parts.ptr, longest, ..parameters };
        if longest == 1 {
            let launch = Launch::new([self.decode_blocks, parts.count, 1], 128);
            step.launch(self.decode, launch, &parameters)?;
        } else {
            let grid = [(longest * (width / 8)).div_ceil(128), heads + 2 * kv_heads, briefs.count];
            step.launch(self.append, Launch::new(grid, 128), &parameters)?;
            let blocks = kv_heads * (longest * (heads / kv_heads)).div_ceil(PREFILL_ROWS);
            step.launch(self.prefill, self.prefill_launch([blocks, parts.count, 1]), &parameters)?;
        }
        self.launch_merge(step, [longest, briefs.count], parts.count / briefs.count, parameters)
    }

    fn launch_runs(&self, step: &Step, parameters: Parameters) -> Result<(), CudaError> {
        let Parameters { heads, kv_heads, width, .. } = parameters;
        let tables = step.tables;
        let tiles = |run: &SpanRecord| (run.length * (heads / kv_heads)).div_ceil(PREFILL_ROWS);
        let blocks = kv_heads * tables.run_records.iter().map(tiles).sum::<u32>();
        let depth = tables.run_records.iter().map(|run| run.start).max().unwrap_or(0);
        let room = self.partial_rows / (tables.token_ids.count * heads);
        let splits = splits(blocks, depth / PAGE_TOKENS as u32, room, self.card.multiprocessors);
        let (spans, pieces) = (tables.runs.ptr, tables.chunks.ptr);
        let parameters = Parameters { spans, pieces, splits, ..parameters };

        // As append.cu has it, a thread takes 8 values of 4 heads.
        let tokens = tables.chunks.count * CHUNK_TOKENS as u32;
        let grid = [tokens * (width / 8) / 128, heads.div_ceil(4) + 2 * kv_heads.div_ceil(4), 1];
        step.launch(self.append, Launch::new(grid, 128), &parameters)?;
        step.launch(self.prefill, self.prefill_launch([blocks, splits, 1]), &parameters)?;
        if splits > 1 {
            self.launch_merge(step, [tokens, 1], splits, parameters)?;
        }
        Ok(())
    }

    /// `pieces` is how many partial results a row may be expected to have.
    fn launch_merge(
        &self,
        step: &Step,
        [tokens, spans]: [u32; 2],
        pieces: u32,
        parameters: Parameters,
    ) -> Result<(), CudaError> {
        let merge_slices = pieces.div_ceil(5).next_power_of_two().min(16);
        let threads = parameters.heads * (parameters.width / 4) * merge_slices;
        let launch = Launch::new([tokens, threads.div_ceil(256), spans], 256);
        step.launch(self.merge, launch, &Parameters { merge_slices, ..parameters })
    }

    /// Shared memory holds the queries, the tiles of keys and values, and with wgmma some barriers and scales.
    fn prefill_launch(&self, grid: [u32; 3]) -> Launch {
        if self.fp4 {
            return Launch::new(grid, 384).shared(99 << 10);
        }
        let width = self.parameters.width;
        let (threads, tile_rows) = match (self.card.capabilities.wgmma, width) {
            (true, _) => (384, 5 * 64 + 4),
            (_, 256) => (256, 2 * 32),
            _ => (256, 2 * 64),
        };
        Launch::new(grid, threads).shared(2 * width * (PREFILL_ROWS + tile_rows))
    }
}

/// Into how many splits, at most `room`, to cut the `pages` that each of `blocks` attends to. A few
/// tokens deep in a sequence fill the card only if blocks share out its pages.
fn splits(blocks: u32, pages: u32, room: u32, multiprocessors: u32) -> u32 {
    let time = |splits: u32| {
        let merge = if splits > 1 { BLOCK_OVERHEAD_PAGES } else { 0 };
        (blocks * splits).div_ceil(multiprocessors)
            * (pages.div_ceil(splits) + BLOCK_OVERHEAD_PAGES + merge)
    };
    (1..=room.min(multiprocessors)).min_by_key(|&splits| time(splits)).unwrap_or(1)
}

impl DeviceOp for DeviceAttention {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let tables = step.tables;
        let (coordinates, pages) = (tables.coordinates.ptr, tables.pages.ptr);
        let parameters = Parameters { coordinates, pages, ..self.parameters };
        if tables.briefs.count > 0 {
            self.launch_briefs(step, parameters)?;
        }
        if tables.runs.count > 0 {
            self.launch_runs(step, parameters)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::splits;

    #[test]
    fn pages_are_split_only_where_that_fills_the_card() {
        assert_eq!(splits(4, 0, 500, 132), 1);
        assert_eq!(splits(4, 256, 500, 132), 32);
        assert_eq!(splits(96, 512, 4, 132), 4);
        assert_eq!(splits(96, 8, 4, 132), 1);
        assert_eq!(splits(768, 2048, 0, 132), 1);
    }
}
