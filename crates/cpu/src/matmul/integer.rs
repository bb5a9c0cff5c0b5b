//! Products of integer codes with 8-bit inputs.

use bytemuck::{Pod, Zeroable};

use super::blocks::{Block, Blocks, Chunk, Marks};
use super::codes::{BYTES, Codes, Eight, STEPS, for_steps, place, with_codes};
use super::layout::{BLOCK, INTEGER_CHUNK, Kind};
use super::scales::{Reader, Scales};
use super::{Input, MOST_ROWS, Strip, Sums, for_tiles};
use crate::memory::{LINE, Scratch, prefetch, prefetch_past};
use crate::simd::{LANES, Math, Simd, Words, kernel};

/// A block with a byte for each code and a float for each scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Staged {
    scales: Scales,
    codes: [Words; 2 * STEPS],
}

/// Up to this many input rows, unpacking each code twice costs less than staging it.
const STREAMED_ROWS: usize = 8;
/// With this many input rows the loads are too sparse for any processor to fetch far enough ahead.
const SPARSE_ROWS: usize = 3;
const SPARSE_AHEAD: isize = 2048;

/// For a few input rows, codes are unpacked in registers as they stream past. For more, each chunk
/// is unpacked once into the nearest cache.
pub(super) fn multiply<S: Simd>(
    s: S,
    strip: Strip<'_>,
    input: &Input<'_>,
    rows: &[u32],
    sums: &mut [Sums],
    scratch: Scratch<'_>,
) {
    let Kind::Integer(packing) = strip.layout.kind else { unreachable!("not an integer strip") };
    if !S::UNROLLED || rows.len() > STREAMED_ROWS {
        return with_codes!(packing, C => stage::<S, C>(s, strip, input, rows, sums, scratch));
    }
    let height = rows.len().div_ceil(rows.len().div_ceil(S::INTEGER_ROWS));
    for (rows, sums) in rows.chunks(height).zip(sums.chunks_mut(height)) {
        macro_rules! heights {
            ($($height:literal)*) => {
                with_codes!(packing, C => match rows.len() {
                    $($height if const { S::UNROLLED && S::INTEGER_ROWS >= $height } => {
                        stream::<S, C, $height>(s, strip, input, rows, sums)
                    })*
                    _ => unreachable!("no tile is that high"),
                })
            };
        }
        heights!(1 2 3 4 5 6);
    }
}

fn stream<S: Simd, C: Codes, const T: usize>(
    s: S,
    strip: Strip<'_>,
    input: &Input<'_>,
    rows: &[u32],
    sums: &mut [Sums],
) {
    let ahead = s.stream_ahead().max(if T < SPARSE_ROWS { 0 } else { SPARSE_AHEAD });
    kernel!(s, {
        let mut reader = Reader::new(s, strip.layout, strip.bytes);
        let mut tile = Tile::<S, T>::new(s, sums);
        for chunk in 0..strip.layout.chunks {
            let inputs = input.chunk(chunk);
            let (x, mut marks) = (pick::<T>(inputs.blocks, rows), [0; T]);
            for (marks, &row) in marks.iter_mut().zip(rows) {
                *marks = inputs.marks[row as usize];
            }
            let marked = marks.iter().fold(0, |all, marks| all | marks);
            reader.start_chunk(s);
            for block in 0..strip.layout.blocks(chunk) {
                let mut scales = Scales::zeroed();
                let codes = reader.block::<C>(s, block, &mut scales);
                if ahead != 0 {
                    prefetch_past(&codes[0], ahead - LINE as isize);
                    prefetch_past(codes, ahead);
                }
                let (mut blocks, mut again) = (nth(x, block), marked >> block & 1 != 0);
                loop {
                    tile.add::<C>(s, codes, &scales, blocks);
                    if !std::mem::take(&mut again) {
                        break;
                    }
                    for t in 0..T {
                        blocks[t] = match marks[t] >> block & 1 {
                            0 => &Block::ZERO,
                            _ => &inputs.remainders[rows[t] as usize][block],
                        };
                    }
                }
            }
        }
        tile.finish(s);
    });
}

fn stage<S: Simd, C: Codes>(
    s: S,
    strip: Strip<'_>,
    input: &Input<'_>,
    rows: &[u32],
    sums: &mut [Sums],
    mut scratch: Scratch<'_>,
) {
    let (layout, staging) = (strip.layout, scratch.take(INTEGER_CHUNK / BLOCK));
    let list = scratch.take(rows.len() * INTEGER_CHUNK / BLOCK);
    // Where whole bytes cost no more, centring codes on 128 saves each group its offset.
    let centred = const { S::BIASED_BYTES && C::GROUP == STEPS && C::RUN > 0 } && layout.zero > 0;
    let lift = if centred { 128 - layout.zero } else { 0 };
    for chunk in 0..layout.chunks {
        let staged = &mut staging[..layout.blocks(chunk)];
        let next = unpack::<S, C>(s, strip, chunk, lift, staged);
        let next = Upcoming { next, end: next.wrapping_add(layout.chunk_bytes), share: 0 };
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
fn unpack<S: Simd, C: Codes>(
    s: S,
    strip: Strip<'_>,
    chunk: usize,
    lift: u8,
    staged: &mut [Staged],
) -> *const u8 {
    kernel!(s, {
        let bytes = &strip.bytes[chunk * strip.layout.chunk_bytes..];
        let mut reader = Reader::new(s, strip.layout, bytes);
        let lift = s.splat_word(BYTES * u32::from(lift));
        reader.start_chunk(s);
        for (block, staged) in staged.iter_mut().enumerate() {
            let codes = reader.block::<C>(s, block, &mut staged.scales);
            let parts = codes.chunks_exact(S::TILE_VECTORS * C::VECTORS);
            for (part, to) in parts.zip(staged.codes.chunks_exact_mut(S::TILE_VECTORS * STEPS)) {
                let mut planes = [[lift; 2]; 2];
                for_steps!(S, |step| {
                    let codes = C::step(s, part, step, &mut planes);
                    for v in 0..S::TILE_VECTORS {
                        s.store_words(
                            &mut to[step * S::TILE_VECTORS + v],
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
struct Upcoming {
    next: *const u8,
    end: *const u8,
    /// Bytes to fetch before each block of each tile.
    share: usize,
}

impl Upcoming {
    #[inline(always)]
    fn fetch(&mut self) {
        let stop = self.end.min(self.next.wrapping_add(self.share));
        while self.next < stop {
            prefetch(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
    }
}

fn tiles<S: Simd, C: Codes>(
    s: S,
    staged: &[Staged],
    inputs: &[Blocks],
    rows: &[u32],
    sums: &mut [Sums],
    mut upcoming: Upcoming,
) {
    let turns = staged.len() * rows.len().div_ceil(S::INTEGER_ROWS);
    upcoming.share = (upcoming.end.addr() - upcoming.next.addr()).div_ceil(turns);
    kernel!(s, {
        let mut upcoming = upcoming;
        for_tiles!(rows.len(), S::INTEGER_ROWS, |first, T| {
            let (mut tile, x) =
                (Tile::<S, T>::new(s, &mut sums[first..]), pick(inputs, &rows[first..]));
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

/// The numbers of the bits that are set in each [`Marks`], and how many they are.
static SET_BITS: [([Marked; 8], u16); 256] = {
    let (mut table, mut index) = ([([0; 8], 0); 256], 0);
    while index < 256 * 8 {
        let (marks, bit) = (index / 8, index % 8);
        if marks >> bit & 1 != 0 {
            table[marks].0[table[marks].1 as usize] = bit as Marked;
            table[marks].1 += 1;
        }
        index += 1;
    }
    table
};

/// Lists the blocks of `rows` that have remainders. A branch on each would be mispredicted.
fn list_marked<'a>(marks: &[Marks], rows: &[u32], list: &'a mut [Marked]) -> &'a [Marked] {
    let mut count = 0;
    for (place, &row) in (0..).zip(rows) {
        let (blocks, set) = &SET_BITS[usize::from(marks[row as usize])];
        list[count..][..8].copy_from_slice(&blocks.map(|block| place << 8 | block));
        count += usize::from(*set);
    }
    &list[..count]
}

fn remainders<S: Simd, C: Codes>(
    s: S,
    staged: &[Staged],
    inputs: Chunk<'_>,
    rows: &[u32],
    marked: &[Marked],
    sums: &mut [Sums],
) {
    kernel!(s, {
        for &marked in marked {
            let (place, block) = (usize::from(marked >> 8), usize::from(marked & 7));
            let x = &inputs.remainders[rows[place] as usize][block];
            let mut tile = Tile::<S, 1>::new(s, &mut sums[place..]);
            tile.add::<C>(s, &staged[block].codes, &staged[block].scales, [x]);
            tile.finish(s);
        }
    });
}

/// Block number `block` of each row.
#[inline(always)]
fn nth<const T: usize>(rows: [&Blocks; T], block: usize) -> [&Block; T] {
    let mut blocks = [&rows[0][block]; T];
    for (picked, row) in blocks.iter_mut().zip(rows) {
        *picked = &row[block];
    }
    blocks
}

/// The first `T` of `rows`.
#[inline(always)]
fn pick<'a, const T: usize>(inputs: &'a [Blocks], rows: &[u32]) -> [&'a Blocks; T] {
    let mut picked = [&inputs[0]; T];
    for (picked, &row) in picked.iter_mut().zip(&rows[..T]) {
        *picked = &inputs[row as usize];
    }
    picked
}

/// The sums of `T` input rows.
struct Tile<'a, S: Simd, const T: usize> {
    sums: &'a mut [Sums],
    held: [[S::F; 2]; T],
}

#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
impl<'a, S: Simd, const T: usize> Tile<'a, S, T> {
    /// Where registers are short, the sums stay in memory.
    const HELD: bool = S::TILE_VECTORS == 2 || T == 1;

    #[inline(always)]
    fn new(s: S, sums: &'a mut [Sums]) -> Self {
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
    fn add<C: Codes>(&mut self, s: S, codes: &[Words], scales: &Scales, blocks: [&Block; T]) {
        let (front, back) = codes.split_at(S::TILE_VECTORS * C::VECTORS);
        self.part::<C>(s, front, 0, scales, blocks);
        if const { S::TILE_VECTORS == 1 } {
            self.part::<C>(s, back, 1, scales, blocks);
        }
    }

    /// The same for the vectors of rows from `first`.
    #[inline(always)]
    fn part<C: Codes>(
        &mut self,
        s: S,
        codes: &[Words],
        first: usize,
        scales: &Scales,
        x: [&Block; T],
    ) {
        let nothing = [[s.splat_word(0); 2]; T];
        let (mut whole, mut run, mut planes) = (nothing, nothing, [nothing[0]; 2]);
        if C::RUN == 0 && S::BIASED_BYTES {
            for t in 0..T {
                whole[t] = [s.splat_word(x[t].unbias); 2];
            }
        }
        for_steps!(S, |step| {
            if step == C::GROUP {
                whole = nothing;
            }
            let weights = C::step(s, codes, step, &mut planes);
            for t in 0..T {
                let four = s.splat_word(x[t].steps[step]);
                for v in 0..S::TILE_VECTORS {
                    if C::RUN == 0 {
                        whole[t][v] = s.pin(s.dot_bytes(whole[t][v], weights[v], four));
                        continue;
                    }
                    if step.is_multiple_of(C::RUN) {
                        run[t][v] = s.open_run(whole[t][v]);
                    }
                    run[t][v] = s.pin(s.dot_codes(run[t][v], weights[v], four));
                    if (step + 1).is_multiple_of(C::RUN) {
                        whole[t][v] = s.close_run(whole[t][v], run[t][v]);
                    }
                }
            }
            if (step + 1).is_multiple_of(C::GROUP) {
                let affine = &scales[step / C::GROUP];
                for t in 0..T {
                    let total = if C::GROUP == STEPS { x[t].total } else { x[t].halves[step / 4] };
                    for v in 0..S::TILE_VECTORS {
                        let (held, stored) =
                            (&mut self.held[t][first + v], &mut self.sums[t][first + v]);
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
    strip: Strip<'_>,
    row: usize,
    out: &mut [f32],
    mut scratch: Scratch<'_>,
) {
    let Kind::Integer(packing) = strip.layout.kind else { unreachable!("not an integer strip") };
    let (staging, v, lane) = (scratch.take(INTEGER_CHUNK / BLOCK), row / LANES, row % LANES);
    for (chunk, out) in out.chunks_mut(INTEGER_CHUNK).enumerate() {
        let staged = &mut staging[..strip.layout.blocks(chunk)];
        let (group, is_level) = with_codes!(packing, C => {
            unpack::<S, C>(s, strip, chunk, 0, staged);
            (C::GROUP, C::RUN == 0)
        });
        let flip = if is_level && S::BIASED_BYTES { 0x80 } else { 0 };
        for (out, staged) in out.chunks_mut(BLOCK).zip(staged) {
            for (step, out) in out.chunks_mut(4).enumerate() {
                let affine = &staged.scales[usize::from(step >= group)];
                let offset = if is_level { 0.0 } else { affine.offset[v][lane] };
                let bytes =
                    staged.codes[place(S::TILE_VECTORS, STEPS, v, step)][lane].to_ne_bytes();
                for (out, byte) in out.iter_mut().zip(bytes) {
                    *out = f32::from((byte ^ flip) as i8) * affine.scale[v][lane] + offset;
                }
            }
        }
    }
}
