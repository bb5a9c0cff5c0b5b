//! The kernels for integer codes, which meet 8-bit inputs.

use bytemuck::{Pod, Zeroable};

use super::blocks::{Int8Block, Int8Blocks, Int8Chunk, RemainderMarks};
use super::codes::{BYTES, Eight, IntegerCodes, QUADS, for_quads, vector_index, with_codes};
use super::layout::{BLOCK, CodeKind, INTEGER_CHUNK};
use super::scales::{GroupAffines, PanelReader};
use super::{MOST_ROWS, PackedInput, Panel, PanelSums, for_tiles};
use crate::memory::{LINE, Scratch, prefetch, prefetch_past};
use crate::simd::{LANES, Math, Simd, Words, kernel};

/// A block with a byte for each code and a float for each scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StagedBlock {
    scales: GroupAffines,
    codes: [Words; 2 * QUADS],
}

/// Up to this many input rows, unpacking each code twice costs less than staging it.
const STREAMED_ROWS: usize = 8;
/// From this many input rows on, loads come too seldom for any processor to prefetch far enough
/// unaided, so the kernel prefetches [`SPARSE_AHEAD`] bytes ahead.
const SPARSE_ROWS: usize = 3;
const SPARSE_AHEAD: isize = 2048;

/// For a few input rows (GEMV), codes are unpacked in registers as they stream past. For more
/// (GEMM), each chunk is unpacked once into the L1 cache.
pub(super) fn multiply<S: Simd>(
    s: S,
    panel: Panel<'_>,
    input: &PackedInput<'_>,
    rows: &[u32],
    sums: &mut [PanelSums],
    scratch: Scratch<'_>,
) {
    let CodeKind::Integer(packing) = panel.layout.kind else {
        unreachable!("not an integer panel")
    };
    if !S::UNROLLED || rows.len() > STREAMED_ROWS {
        return with_codes!(packing, C => gemm::<S, C>(s, panel, input, rows, sums, scratch));
    }
    let height = rows.len().div_ceil(rows.len().div_ceil(S::INTEGER_ROWS));
    for (rows, sums) in rows.chunks(height).zip(sums.chunks_mut(height)) {
        macro_rules! heights {
            ($($height:literal)*) => {
                with_codes!(packing, C => match rows.len() {
                    $($height if const { S::UNROLLED && S::INTEGER_ROWS >= $height } => {
                        gemv::<S, C, $height>(s, panel, input, rows, sums)
                    })*
                    _ => unreachable!("no tile is that high"),
                })
            };
        }
        heights!(1 2 3 4 5 6);
    }
}

fn gemv<S: Simd, C: IntegerCodes, const T: usize>(
    s: S,
    panel: Panel<'_>,
    input: &PackedInput<'_>,
    rows: &[u32],
    sums: &mut [PanelSums],
) {
    let ahead = s.stream_ahead().max(if T < SPARSE_ROWS { 0 } else { SPARSE_AHEAD });
    kernel!(s, {
        let mut reader = PanelReader::new(s, panel.layout, panel.bytes);
        let mut tile = IntegerTile::<S, T>::new(s, sums);
        for chunk in 0..panel.layout.chunks {
            let inputs = input.chunk(chunk);
            let x = tile_rows::<T>(inputs.blocks, rows);
            let mut marks = [0; T];
            for (marks, &row) in marks.iter_mut().zip(rows) {
                *marks = inputs.marks[row as usize];
            }
            let marked = marks.iter().fold(0, |all, marks| all | marks);
            reader.start_chunk(s);
            for block in 0..panel.layout.blocks(chunk) {
                let mut scales = GroupAffines::zeroed();
                let codes = reader.block::<C>(s, block, &mut scales);
                if ahead != 0 {
                    prefetch_past(&codes[0], ahead - LINE as isize);
                    prefetch_past(codes, ahead);
                }
                // Once for the blocks, and again if any row has a remainder here.
                let mut blocks = nth(x, block);
                let mut again = marked >> block & 1 != 0;
                loop {
                    tile.add::<C>(s, codes, &scales, blocks);
                    if !std::mem::take(&mut again) {
                        break;
                    }
                    for t in 0..T {
                        blocks[t] = match marks[t] >> block & 1 {
                            0 => &Int8Block::ZERO,
                            _ => &inputs.remainders[rows[t] as usize][block],
                        };
                    }
                }
            }
        }
        tile.finish(s);
    });
}

fn gemm<S: Simd, C: IntegerCodes>(
    s: S,
    panel: Panel<'_>,
    input: &PackedInput<'_>,
    rows: &[u32],
    sums: &mut [PanelSums],
    mut scratch: Scratch<'_>,
) {
    let layout = panel.layout;
    let staging = scratch.take(INTEGER_CHUNK / BLOCK);
    let list = scratch.take(rows.len() * INTEGER_CHUNK / BLOCK);
    // Where the dot product takes weights as `level + 128`, adding `lift` to the codes makes them
    // such bytes. They then need no offset, which saves a multiplication for each group.
    let centred = const { S::BIASED_BYTES && C::GROUP == QUADS && C::RUN > 0 } && layout.zero > 0;
    let lift = if centred { 128 - layout.zero } else { 0 };
    for chunk in 0..layout.chunks {
        let staged = &mut staging[..layout.blocks(chunk)];
        let next = unpack::<S, C>(s, panel, chunk, lift, staged);
        let next = NextChunk { next, end: next.wrapping_add(layout.chunk_bytes), share: 0 };
        let inputs = input.chunk(chunk);
        let marked = list_marked(inputs.marks, rows, list);
        if centred {
            tiles::<S, Eight>(s, staged, inputs.blocks, rows, sums, next);
            remainders::<S, Eight>(s, staged, inputs, rows, marked, sums);
        } else {
            tiles::<S, C::Unpacked>(s, staged, inputs.blocks, rows, sums, next);
            remainders::<S, C::Unpacked>(s, staged, inputs, rows, marked, sums);
        }
    }
}

/// Unpacks a chunk, adding `lift` to each code, and returns where it ends.
fn unpack<S: Simd, C: IntegerCodes>(
    s: S,
    panel: Panel<'_>,
    chunk: usize,
    lift: u8,
    staged: &mut [StagedBlock],
) -> *const u8 {
    kernel!(s, {
        let bytes = &panel.bytes[chunk * panel.layout.chunk_bytes..];
        let mut reader = PanelReader::new(s, panel.layout, bytes);
        let lift = s.splat_word(BYTES * u32::from(lift));
        reader.start_chunk(s);
        for (block, staged) in staged.iter_mut().enumerate() {
            let codes = reader.block::<C>(s, block, &mut staged.scales);
            let parts = codes.chunks_exact(S::TILE_VECTORS * C::VECTORS);
            for (part, to) in parts.zip(staged.codes.chunks_exact_mut(S::TILE_VECTORS * QUADS)) {
                let mut planes = [[lift; 2]; 2];
                for_quads!(S, |quad| {
                    let codes = C::quad(s, part, quad, &mut planes);
                    for v in 0..S::TILE_VECTORS {
                        s.store_words(
                            &mut to[quad * S::TILE_VECTORS + v],
                            s.add_words(codes[v], lift),
                        );
                    }
                });
            }
        }
        reader.rest.as_ptr().cast()
    })
}

/// The chunk after this one, which is fetched a few lines at a time while this one is in use.
#[derive(Clone, Copy)]
struct NextChunk {
    next: *const u8,
    end: *const u8,
    /// Bytes to fetch before each block of each tile.
    share: usize,
}

impl NextChunk {
    #[inline(always)]
    fn fetch(&mut self) {
        let stop = self.end.min(self.next.wrapping_add(self.share));
        while self.next < stop {
            prefetch(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
    }
}

fn tiles<S: Simd, C: IntegerCodes>(
    s: S,
    staged: &[StagedBlock],
    inputs: &[Int8Blocks],
    rows: &[u32],
    sums: &mut [PanelSums],
    mut upcoming: NextChunk,
) {
    let turns = staged.len() * rows.len().div_ceil(S::INTEGER_ROWS);
    upcoming.share = (upcoming.end.addr() - upcoming.next.addr()).div_ceil(turns);
    kernel!(s, {
        let mut upcoming = upcoming;
        for_tiles!(rows.len(), S::INTEGER_ROWS, |first, T| {
            let mut tile = IntegerTile::<S, T>::new(s, &mut sums[first..]);
            let x = tile_rows(inputs, &rows[first..]);
            for (block, staged) in (0..INTEGER_CHUNK / BLOCK).zip(staged) {
                upcoming.fetch();
                tile.add::<C>(s, &staged.codes, &staged.scales, nth(x, block));
            }
            tile.finish(s);
        });
    });
}

/// A block's number in the low byte, and in the high byte its row's place among those multiplied.
type Marked = u16;
const _: () = assert!(MOST_ROWS <= 256);

/// The numbers of the bits that are set in each [`RemainderMarks`], and how many they are.
static SET_BITS: [([Marked; 8], u16); 256] = {
    let mut table = [([0; 8], 0); 256];
    let mut index = 0;
    while index < 256 * 8 {
        let marks = index / 8;
        let bit = index % 8;
        if marks >> bit & 1 != 0 {
            table[marks].0[table[marks].1 as usize] = bit as Marked;
            table[marks].1 += 1;
        }
        index += 1;
    }
    table
};

/// Lists the blocks of `rows` that have remainders. A branch on each would be mispredicted.
fn list_marked<'a>(marks: &[RemainderMarks], rows: &[u32], list: &'a mut [Marked]) -> &'a [Marked] {
    let mut count = 0;
    for (place, &row) in (0..).zip(rows) {
        let (blocks, set) = &SET_BITS[usize::from(marks[row as usize])];
        list[count..][..8].copy_from_slice(&blocks.map(|block| place << 8 | block));
        count += usize::from(*set);
    }
    &list[..count]
}

fn remainders<S: Simd, C: IntegerCodes>(
    s: S,
    staged: &[StagedBlock],
    inputs: Int8Chunk<'_>,
    rows: &[u32],
    marked: &[Marked],
    sums: &mut [PanelSums],
) {
    kernel!(s, {
        for &marked in marked {
            let place = usize::from(marked >> 8);
            let block = usize::from(marked & 7);
            let x = &inputs.remainders[rows[place] as usize][block];
            let mut tile = IntegerTile::<S, 1>::new(s, &mut sums[place..]);
            tile.add::<C>(s, &staged[block].codes, &staged[block].scales, [x]);
            tile.finish(s);
        }
    });
}

/// Block number `block` of each row.
#[inline(always)]
fn nth<const T: usize>(rows: [&Int8Blocks; T], block: usize) -> [&Int8Block; T] {
    let mut blocks = [&rows[0][block]; T];
    for (chosen, row) in blocks.iter_mut().zip(rows) {
        *chosen = &row[block];
    }
    blocks
}

/// The first `T` of `rows`.
#[inline(always)]
fn tile_rows<'a, const T: usize>(inputs: &'a [Int8Blocks], rows: &[u32]) -> [&'a Int8Blocks; T] {
    let mut chosen = [&inputs[0]; T];
    for (chosen, &row) in chosen.iter_mut().zip(&rows[..T]) {
        *chosen = &inputs[row as usize];
    }
    chosen
}

/// The sums of `T` input rows.
struct IntegerTile<'a, S: Simd, const T: usize> {
    sums: &'a mut [PanelSums],
    held: [[S::F; 2]; T],
}

#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
impl<'a, S: Simd, const T: usize> IntegerTile<'a, S, T> {
    /// Where registers are short, the sums stay in memory.
    const HELD: bool = S::TILE_VECTORS == 2 || T == 1;

    #[inline(always)]
    fn new(s: S, sums: &'a mut [PanelSums]) -> Self {
        Self { sums: &mut sums[..T], held: [[s.zero(); 2]; T] }
    }

    #[inline(always)]
    fn finish(self, s: S) {
        for t in 0..if Self::HELD { T } else { 0 } {
            for v in 0..2 {
                let sum = &mut self.sums[t][v];
                s.store(sum, s.add(s.load(sum), self.held[t][v]));
            }
        }
    }

    /// Adds the products of one block of each row.
    #[inline(always)]
    fn add<C: IntegerCodes>(
        &mut self,
        s: S,
        codes: &[Words],
        scales: &GroupAffines,
        blocks: [&Int8Block; T],
    ) {
        let (front, back) = codes.split_at(S::TILE_VECTORS * C::VECTORS);
        self.part::<C>(s, front, 0, scales, blocks);
        if const { S::TILE_VECTORS == 1 } {
            self.part::<C>(s, back, 1, scales, blocks);
        }
    }

    /// The same for the vectors of rows from `first`.
    #[inline(always)]
    fn part<C: IntegerCodes>(
        &mut self,
        s: S,
        codes: &[Words],
        first: usize,
        scales: &GroupAffines,
        x: [&Int8Block; T],
    ) {
        let nothing = [[s.splat_word(0); 2]; T];
        // The integer sums of the group under one scale, and of the run within it.
        let mut whole = nothing;
        let mut run = nothing;
        let mut planes = [nothing[0]; 2];
        if C::RUN == 0 && S::BIASED_BYTES {
            for t in 0..T {
                whole[t] = [s.splat_word(x[t].unbias); 2];
            }
        }
        for_quads!(S, |quad| {
            if quad == C::GROUP {
                whole = nothing;
            }
            let weights = C::quad(s, codes, quad, &mut planes);
            for t in 0..T {
                let four = s.splat_word(x[t].quads[quad]);
                for v in 0..S::TILE_VECTORS {
                    if C::RUN == 0 {
                        whole[t][v] = s.pin(s.dot_bytes(whole[t][v], weights[v], four));
                        continue;
                    }
                    if quad.is_multiple_of(C::RUN) {
                        run[t][v] = s.open_run(whole[t][v]);
                    }
                    run[t][v] = s.pin(s.dot_codes(run[t][v], weights[v], four));
                    if (quad + 1).is_multiple_of(C::RUN) {
                        whole[t][v] = s.close_run(whole[t][v], run[t][v]);
                    }
                }
            }
            if (quad + 1).is_multiple_of(C::GROUP) {
                let affine = &scales[quad / C::GROUP];
                for t in 0..T {
                    let total = if C::GROUP == QUADS { x[t].total } else { x[t].halves[quad / 4] };
                    for v in 0..S::TILE_VECTORS {
                        let held = &mut self.held[t][first + v];
                        let stored = &mut self.sums[t][first + v];
                        let mut sum = if Self::HELD { *held } else { s.load(stored) };
                        let scale = s.mul(s.load(&affine.scale[first + v]), s.splat(x[t].scale));
                        sum = s.fma(s.convert(whole[t][v]), scale, sum);
                        if C::RUN > 0 {
                            sum = s.fma(s.load(&affine.offset[first + v]), s.splat(total), sum);
                        }
                        if Self::HELD {
                            *held = sum;
                        } else {
                            s.store(stored, sum);
                        }
                    }
                }
            }
        });
    }
}

pub(super) fn decode<S: Simd>(
    s: S,
    panel: Panel<'_>,
    row: usize,
    out: &mut [f32],
    mut scratch: Scratch<'_>,
) {
    let CodeKind::Integer(packing) = panel.layout.kind else {
        unreachable!("not an integer panel")
    };
    let staging = scratch.take(INTEGER_CHUNK / BLOCK);
    let v = row / LANES;
    let lane = row % LANES;
    for (chunk, out) in out.chunks_mut(INTEGER_CHUNK).enumerate() {
        let staged = &mut staging[..panel.layout.blocks(chunk)];
        let (group, is_level) = with_codes!(packing, C => {
            unpack::<S, C>(s, panel, chunk, 0, staged);
            (C::GROUP, C::RUN == 0)
        });
        let flip = if is_level && S::BIASED_BYTES { 0x80 } else { 0 };
        for (out, staged) in out.chunks_mut(BLOCK).zip(staged) {
            for (quad, out) in out.chunks_mut(4).enumerate() {
                let affine = &staged.scales[usize::from(quad >= group)];
                let offset = if is_level { 0.0 } else { affine.offset[v][lane] };
                let bytes =
                    staged.codes[vector_index(S::TILE_VECTORS, QUADS, v, quad)][lane].to_ne_bytes();
                for (out, byte) in out.iter_mut().zip(bytes) {
                    *out = f32::from((byte ^ flip) as i8) * affine.scale[v][lane] + offset;
                }
            }
        }
    }
}
