//! Products of integer codes with 8-bit inputs.

use bytemuck::{Pod, Zeroable};

use super::codes::{BYTES, Codes, Eight, STEPS, for_steps, place, with_codes};
use super::input::{Block, Blocks, Input};
use super::layout::{BLOCK, INTEGER_CHUNK, Kind};
use super::scales::{Reader, Scales};
use super::{Strip, Sums, for_tiles};
use crate::memory::{LINE, Scratch, prefetch, prefetch_past};
use crate::simd::{LANES, Math, Simd, Words, kernel};

/// A block with a byte for each code and a float for each scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Staged {
    scales: Scales,
    codes: [Words; 2 * STEPS],
}

/// For up to four input rows, codes are unpacked in registers as they stream past. For more, each
/// chunk is unpacked once into the nearest cache.
pub(super) fn multiply<S: Simd>(
    s: S,
    strip: Strip<'_>,
    input: &Input<'_>,
    rows: &[u32],
    sums: &mut [Sums],
    mut scratch: Scratch<'_>,
) {
    let Kind::Integer(packing) = strip.layout.kind else { unreachable!("not an integer strip") };
    with_codes!(packing, C => match rows.len() {
        1 if const { S::UNROLLED } => stream::<S, C, 1>(s, strip, input, rows, sums),
        2 if const { S::UNROLLED } => stream::<S, C, 2>(s, strip, input, rows, sums),
        3 if const { S::UNROLLED } => stream::<S, C, 3>(s, strip, input, rows, sums),
        4 if const { S::UNROLLED } => stream::<S, C, 4>(s, strip, input, rows, sums),
        _ => stage::<S, C>(s, strip, input, rows, sums, scratch.take(INTEGER_CHUNK / BLOCK)),
    });
}

fn stream<S: Simd, C: Codes, const T: usize>(
    s: S,
    strip: Strip<'_>,
    input: &Input<'_>,
    rows: &[u32],
    sums: &mut [Sums],
) {
    kernel!(s, {
        let mut reader = Reader::new(s, strip.layout, strip.bytes);
        let mut tile = Tile::<S, T>::new(s, sums);
        for chunk in 0..strip.layout.chunks {
            let x = pick::<T>(input.blocks(chunk), rows);
            reader.start_chunk(s);
            for block in 0..strip.layout.blocks(chunk) {
                let mut scales = Scales::zeroed();
                let codes = reader.block::<C>(s, block, &mut scales);
                if s.stream_ahead() != 0 {
                    prefetch_past(&codes[0], s.stream_ahead() - LINE as isize);
                    prefetch_past(codes, s.stream_ahead());
                }
                tile.add::<C>(s, codes, &scales, x, block);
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
    staging: &mut [Staged],
) {
    let layout = strip.layout;
    // Where whole bytes cost no more, centring codes on 128 saves each group its offset.
    let centred = const { S::BIASED_BYTES && C::GROUP == STEPS && C::RUN > 0 } && layout.zero > 0;
    let lift = if centred { 128 - layout.zero } else { 0 };
    for chunk in 0..layout.chunks {
        let staged = &mut staging[..layout.blocks(chunk)];
        let next = unpack::<S, C>(s, strip, chunk, lift, staged);
        let next = Upcoming { next, end: next.wrapping_add(layout.chunk_bytes), share: 0 };
        if centred {
            tiles::<S, Eight>(s, staged, input.blocks(chunk), rows, sums, next);
        } else {
            tiles::<S, C::Unpacked>(s, staged, input.blocks(chunk), rows, sums, next);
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
                tile.add::<C>(s, &staged.codes, &staged.scales, x, block);
            }
            tile.finish(s);
        });
    });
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

    /// Adds the products of block number `block`.
    #[inline(always)]
    fn add<C: Codes>(
        &mut self,
        s: S,
        codes: &[Words],
        scales: &Scales,
        x: [&Blocks; T],
        block: usize,
    ) {
        let (front, back) = codes.split_at(S::TILE_VECTORS * C::VECTORS);
        let mut blocks = [&x[0][block]; T];
        for t in 0..T {
            blocks[t] = &x[t][block];
        }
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
