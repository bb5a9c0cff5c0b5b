//! Products of integer codes with 8-bit inputs.

use bytemuck::cast_slice;

use super::codes::{BYTES, Codes, Eight, STEPS, for_steps, with_codes};
use super::input::{Blocks, Input};
use super::layout::{BLOCK, INTEGER_CHUNK, Kind};
use super::scales::{Reader, Scales};
use super::{AHEAD, Strip, Sums, for_tiles};
use crate::memory::{LINE, Scratch, prefetch, prefetch_past};
use crate::simd::{LANES, Math, Simd, Words, kernel};

/// Up to this many input rows, codes are unpacked in registers as they stream past. For more, each
/// chunk is unpacked once into the nearest cache.
const STREAMED_ROWS: usize = 4;
/// Vectors in an unpacked chunk.
const UNPACKED: usize = 2 * INTEGER_CHUNK / 4;

pub(super) fn multiply<S: Simd>(
    s: S,
    strip: Strip<'_>,
    input: &Input<'_>,
    rows: &[u32],
    sums: &mut [Sums],
    mut scratch: Scratch<'_>,
) {
    let Kind::Integer(packing) = strip.layout.kind else { unreachable!("not an integer strip") };
    let scales = &mut scratch.take::<Scales>(1)[0];
    with_codes!(packing, C => match rows.len() {
        1 => stream::<S, C, 1>(s, &strip, input, rows, sums, scales),
        2 => stream::<S, C, 2>(s, &strip, input, rows, sums, scales),
        3 if const { S::INTEGER_ROWS >= 3 } => stream::<S, C, 3>(s, &strip, input, rows, sums, scales),
        STREAMED_ROWS if const { S::INTEGER_ROWS >= STREAMED_ROWS } => {
            stream::<S, C, STREAMED_ROWS>(s, &strip, input, rows, sums, scales);
        }
        _ => stage::<S, C>(s, &strip, input, rows, sums, scales, scratch.take(UNPACKED)),
    });
}

fn stream<S: Simd, C: Codes, const T: usize>(
    s: S,
    strip: &Strip<'_>,
    input: &Input<'_>,
    rows: &[u32],
    sums: &mut [Sums],
    scales: &mut Scales,
) {
    kernel!(s, {
        let reader = Reader::new(strip.layout.format);
        for chunk in 0..strip.layout.chunks() {
            let (header, codes) = strip.layout.chunk(strip.bytes, chunk);
            let codes = cast_slice(codes);
            prefetch_past(header, AHEAD);
            reader.read::<S, C>(s, header, groups::<C>(codes), scales);
            tile::<S, C, T, true>(s, codes, scales, input.blocks(chunk), rows, sums);
        }
    });
}

fn stage<S: Simd, C: Codes>(
    s: S,
    strip: &Strip<'_>,
    input: &Input<'_>,
    rows: &[u32],
    sums: &mut [Sums],
    scales: &mut Scales,
    staging: &mut [Words],
) {
    let reader = Reader::new(strip.layout.format);
    // Where whole bytes cost no more, centring codes on 128 saves each group its offset.
    let centred = const { S::BIASED_BYTES && C::GROUP == STEPS && C::RUN > 0 } && reader.zero > 0;
    let lift = if centred { 128 - reader.zero } else { 0 };
    for chunk in 0..strip.layout.chunks() {
        let (header, codes) = strip.layout.chunk(strip.bytes, chunk);
        let next = Upcoming { start: codes.as_ptr_range().end, bytes: strip.layout.chunk_bytes() };
        let codes = unpack::<S, C>(s, reader, header, cast_slice(codes), lift, scales, staging);
        if centred {
            tiles::<S, Eight>(s, codes, scales, input.blocks(chunk), rows, sums, next);
        } else {
            tiles::<S, C::Unpacked>(s, codes, scales, input.blocks(chunk), rows, sums, next);
        }
    }
}

#[inline(always)]
fn groups<C: Codes>(codes: &[Words]) -> usize {
    codes.len() / (2 * C::VECTORS) * (STEPS / C::GROUP)
}

/// Reads a chunk's scales, and returns its codes plus `lift` at a byte each.
fn unpack<'a, S: Simd, C: Codes>(
    s: S,
    reader: Reader,
    header: &[u8],
    codes: &'a [Words],
    lift: u8,
    scales: &mut Scales,
    staging: &'a mut [Words],
) -> &'a [Words] {
    kernel!(s, {
        reader.read::<S, C>(s, header, groups::<C>(codes), scales);
        if C::LOW == 8 {
            return codes;
        }
        let lift = s.splat_word(BYTES * u32::from(lift));
        let staging = &mut staging[..codes.len() / C::VECTORS * STEPS];
        for (block, to) in codes.chunks_exact(C::VECTORS).zip(staging.chunks_exact_mut(STEPS)) {
            for_steps!(|step| {
                s.store_words(&mut to[step], s.add_words(C::step(s, block, step), lift));
            });
        }
        staging
    })
}

/// The chunk after this one, to be fetched a little before each tile.
struct Upcoming {
    start: *const u8,
    bytes: usize,
}

fn tiles<S: Simd, C: Codes>(
    s: S,
    codes: &[Words],
    scales: &Scales,
    inputs: &[Blocks],
    rows: &[u32],
    sums: &mut [Sums],
    next: Upcoming,
) {
    let share = next.bytes.div_ceil(LINE * rows.len().div_ceil(S::INTEGER_ROWS));
    let mut lines = (0..next.bytes).step_by(LINE);
    for_tiles!(rows.len(), S::INTEGER_ROWS, |first, T| {
        lines.by_ref().take(share).for_each(|at| prefetch(next.start.wrapping_add(at)));
        let (rows, sums) = (&rows[first..], &mut sums[first..]);
        kernel!(s, { tile::<S, C, T, false>(s, codes, scales, inputs, rows, sums) });
    });
}

/// Adds one chunk's products with the first `T` of `rows` to the first `T` of `sums`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
fn tile<S: Simd, C: Codes, const T: usize, const STREAMED: bool>(
    s: S,
    codes: &[Words],
    scales: &Scales,
    inputs: &[Blocks],
    rows: &[u32],
    sums: &mut [Sums],
) {
    let mut x = [&inputs[0]; T];
    for t in 0..T {
        x[t] = &inputs[rows[t] as usize];
    }
    let sums = &mut sums[..T];
    let vectors = if T == 1 { 2 } else { S::TILE_VECTORS };
    let nothing = [[s.splat_word(0); 2]; T];
    for pass in 0..2 / vectors {
        let mut floats = [[s.zero(); 2]; T];
        for (b, block) in (0..INTEGER_CHUNK / BLOCK).zip(codes.chunks_exact(2 * C::VECTORS)) {
            let block = &block[pass * C::VECTORS..][..vectors * C::VECTORS];
            if STREAMED {
                prefetch_past(block, AHEAD);
            }
            let (mut whole, mut run) = (nothing, nothing);
            if C::RUN == 0 && S::BIASED_BYTES {
                for t in 0..T {
                    whole[t] = [s.splat_word(x[t][b].unbias as u32); 2];
                }
            }
            for_steps!(|step| {
                if step == C::GROUP {
                    whole = nothing;
                }
                let mut weights = nothing[0];
                for v in 0..vectors {
                    weights[v] = C::step(s, &block[v * C::VECTORS..], step);
                }
                for t in 0..T {
                    let four = s.splat_word(x[t][b].steps[step]);
                    for v in 0..vectors {
                        if C::RUN == 0 {
                            whole[t][v] = s.dot_bytes(whole[t][v], weights[v], four);
                            continue;
                        }
                        if step.is_multiple_of(C::RUN) {
                            run[t][v] = s.open_run(whole[t][v]);
                        }
                        run[t][v] = s.dot_codes(run[t][v], weights[v], four);
                        if (step + 1).is_multiple_of(C::RUN) {
                            whole[t][v] = s.close_run(whole[t][v], run[t][v]);
                        }
                    }
                }
                if (step + 1).is_multiple_of(C::GROUP) {
                    let affine = &scales[(b * STEPS + step) / C::GROUP];
                    for t in 0..T {
                        let x = &x[t][b];
                        let total = if C::GROUP == STEPS { x.total } else { x.halves[step / 4] };
                        for v in 0..vectors {
                            let scale = s.mul(s.load(&affine.scale[pass + v]), s.splat(x.scale));
                            floats[t][v] = s.fma(s.convert(whole[t][v]), scale, floats[t][v]);
                            if C::RUN > 0 {
                                let offset = s.load(&affine.offset[pass + v]);
                                floats[t][v] = s.fma(offset, s.splat(total), floats[t][v]);
                            }
                        }
                    }
                }
            });
        }
        for t in 0..T {
            for v in 0..vectors {
                let sum = &mut sums[t][pass + v];
                s.store(sum, s.add(s.load(sum), floats[t][v]));
            }
        }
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
    let (scales, staging) = (&mut scratch.take::<Scales>(1)[0], scratch.take(UNPACKED));
    let (reader, v, lane) = (Reader::new(strip.layout.format), row / LANES, row % LANES);
    for (chunk, out) in out.chunks_mut(INTEGER_CHUNK).enumerate() {
        let (header, codes) = strip.layout.chunk(strip.bytes, chunk);
        let (codes, group, is_level) = with_codes!(packing, C => {
            let codes = unpack::<S, C>(s, reader, header, cast_slice(codes), 0, scales, staging);
            (codes, C::GROUP, C::RUN == 0)
        });
        for (step, out) in out.chunks_mut(4).enumerate() {
            let affine = &scales[step / group];
            let bytes = codes[(step / STEPS * 2 + v) * STEPS + step % STEPS][lane].to_ne_bytes();
            let flip = if is_level && S::BIASED_BYTES { 0x80 } else { 0 };
            let offset = if is_level { 0.0 } else { affine.offset[v][lane] };
            for (out, byte) in out.iter_mut().zip(bytes) {
                *out = f32::from((byte ^ flip) as i8) * affine.scale[v][lane] + offset;
            }
        }
    }
}
