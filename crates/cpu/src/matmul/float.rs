//! The kernels for floating-point weights, which attention also uses for its keys and values.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ninfer_weights::minifloat::decode_e4m3;

use super::layout::{CodeKind, FLOAT_CHUNK};
use super::pack::E4M3_FACTOR;
use super::{PANEL_ROWS, PackedInput, Panel, PanelSums, for_tiles};
use crate::activations::piece;
use crate::memory::{LINE, Scratch, prefetch_past};
use crate::simd::{LANES, Lanes, Math, Simd, Words, kernel};

/// Input rows: floats, or bf16 pairs for [`FloatPanel::Bf16`] where [`Simd::has_pairs`].
#[derive(Clone, Copy)]
pub(crate) struct FloatRows<'a> {
    pub(crate) words: &'a [u32],
    /// Words from one row to the next.
    pub(crate) stride: usize,
    /// The rows to multiply.
    pub(crate) rows: &'a [u32],
}

/// Pairs of columns of a panel, in a form that needs no scale.
#[derive(Clone, Copy)]
pub(crate) enum FloatPanel<'a> {
    F32(&'a [[[Lanes; 2]; 2]]),
    Bf16(&'a [[Words; 2]]),
}

impl<'a> FloatPanel<'a> {
    /// Bytes that [`stage`](Self::stage) needs for each pair.
    pub(crate) const PAIR_BYTES: usize = 2 * PANEL_ROWS * size_of::<f32>();

    /// Writes out what `decode` gives for each pair and vector, in the form that multiplies fastest.
    #[inline(always)]
    pub(crate) fn stage<S: Simd>(
        s: S,
        pairs: usize,
        staging: &'a mut [u8],
        decode: impl Fn(usize, usize) -> [S::F; 2],
    ) -> Self {
        let staging = &mut staging[..pairs * Self::PAIR_BYTES];
        if s.has_pairs() {
            let staging = &mut cast_slice_mut::<_, [Words; 2]>(staging)[..pairs];
            for (pair, to) in staging.iter_mut().enumerate() {
                for (v, to) in to.iter_mut().enumerate() {
                    let [first, second] = decode(pair, v);
                    s.store_words(to, s.pair(first, second));
                }
            }
            return Self::Bf16(staging);
        }
        let staging = cast_slice_mut::<_, [[Lanes; 2]; 2]>(staging);
        for (pair, to) in staging.iter_mut().enumerate() {
            for (v, to) in to.iter_mut().enumerate() {
                let [first, second] = decode(pair, v);
                s.store(&mut to[0], first);
                s.store(&mut to[1], second);
            }
        }
        Self::F32(staging)
    }

    /// Adds the products with `inputs` to `sums`, and prefetches what lies `ahead` bytes further on,
    /// unless that is zero.
    pub(crate) fn accumulate<S: Simd>(
        self,
        s: S,
        inputs: FloatRows<'_>,
        sums: &mut [PanelSums],
        ahead: isize,
    ) {
        match self {
            Self::F32(pairs) => tiles::<S, F32>(s, pairs, inputs, sums, ahead),
            Self::Bf16(pairs) if s.has_pairs() => tiles::<S, Paired>(s, pairs, inputs, sums, ahead),
            Self::Bf16(pairs) => tiles::<S, Bf16>(s, pairs, inputs, sums, ahead),
        }
    }
}

/// How two columns of 16 rows are stored and multiplied.
trait ColumnPair {
    type Pair: Pod;
    /// Multiplications, and words of input, for each pair.
    const PARTS: usize = 2;

    fn weights<S: Simd>(s: S, pair: &Self::Pair, part: usize) -> S::F;

    #[inline(always)]
    fn add<S: Simd>(s: S, sums: S::F, weights: S::F, input: S::F) -> S::F {
        s.fma(weights, input, sums)
    }
}

macro_rules! widened {
    ($name:ident, $pair:ty, |$s:ident, $from:ident, $part:ident| $weights:expr) => {
        struct $name;

        impl ColumnPair for $name {
            type Pair = $pair;

            #[inline(always)]
            fn weights<S: Simd>($s: S, $from: &$pair, $part: usize) -> S::F {
                $weights
            }
        }
    };
}

widened!(F32, [Lanes; 2], |s, pair, part| s.load(&pair[part]));
widened!(F16, [[u16; LANES]; 2], |s, pair, part| s.load_f16(&pair[part]));
widened!(E4m3, [[u8; LANES]; 2], |s, pair, part| s.load_e4m3(&pair[part]));
widened!(Bf16, Words, |s, pair, part| s.with_bits(match part {
    0 => s.shl(s.load_words(pair), 16),
    _ => s.and(s.load_words(pair), s.splat_word(0xffff_0000)),
}));

/// Bf16 weights against bf16 inputs.
struct Paired;

impl ColumnPair for Paired {
    type Pair = Words;
    const PARTS: usize = 1;

    #[inline(always)]
    fn weights<S: Simd>(s: S, pair: &Words, _part: usize) -> S::F {
        s.with_bits(s.load_words(pair))
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, sums: S::F, weights: S::F, input: S::F) -> S::F {
        // SAFETY: `FloatPanel::accumulate` is this type's only user, and checks `has_pairs`.
        unsafe { s.dot_pairs(sums, s.bits(weights), s.bits(input)) }
    }
}

fn tiles<S: Simd, P: ColumnPair>(
    s: S,
    pairs: &[[P::Pair; 2]],
    inputs: FloatRows<'_>,
    sums: &mut [PanelSums],
    ahead: isize,
) {
    for_tiles!(inputs.rows.len(), S::FLOAT_ROWS, |first, T| {
        let inputs = FloatRows { rows: &inputs.rows[first..], ..inputs };
        tile::<S, P, T>(s, pairs, inputs, &mut sums[first..], ahead);
    });
}

#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
fn tile<S: Simd, P: ColumnPair, const T: usize>(
    s: S,
    pairs: &[[P::Pair; 2]],
    inputs: FloatRows<'_>,
    sums: &mut [PanelSums],
    ahead: isize,
) {
    kernel!(s, {
        let mut x = [inputs.words.as_ptr(); T];
        for t in 0..T {
            let start = inputs.rows[t] as usize * inputs.stride;
            x[t] = inputs.words[start..][..pairs.len() * P::PARTS].as_ptr();
        }
        let sums = &mut sums[..T];
        let vectors = if T <= S::FLOAT_ROWS / 3 { 2 } else { S::TILE_VECTORS };
        for pass in 0..2 / vectors {
            let mut floats = [[s.zero(); 2]; T];
            for (index, pair) in pairs.iter().enumerate() {
                if ahead != 0 {
                    prefetch_past(&pair[pass..pass + vectors], ahead);
                }
                for part in 0..P::PARTS {
                    let mut weights = [s.zero(); 2];
                    for v in 0..vectors {
                        weights[v] =
                            s.with_bits(s.pin(s.bits(P::weights(s, &pair[pass + v], part))));
                    }
                    for t in 0..T {
                        // SAFETY: each row was cut to `PARTS` words for every pair.
                        let word = unsafe { *x[t].add(index * P::PARTS + part) };
                        let input = s.with_bits(s.splat_word(word));
                        for v in 0..vectors {
                            floats[t][v] = P::add(s, floats[t][v], weights[v], input);
                        }
                    }
                }
            }
            for t in 0..T {
                for v in 0..vectors {
                    let sum = &mut sums[t][pass + v];
                    s.store(sum, s.add(s.load(sum), floats[t][v]));
                }
            }
        }
    });
}

pub(super) fn multiply<S: Simd>(
    s: S,
    panel: Panel<'_>,
    input: &PackedInput<'_>,
    rows: &[u32],
    sums: &mut [PanelSums],
    mut scratch: Scratch<'_>,
) {
    let layout = panel.layout;
    let ahead =
        if rows.len() > S::FLOAT_ROWS { layout.chunk_bytes as isize } else { s.stream_ahead() };
    for chunk in 0..layout.chunks {
        let (header, codes) = split(panel, chunk);
        let inputs = |paired| input.float_rows(chunk, paired, rows);
        match layout.kind {
            CodeKind::F32 => {
                FloatPanel::F32(cast_slice(codes)).accumulate(s, inputs(false), sums, ahead)
            }
            CodeKind::F16 => tiles::<S, F16>(s, cast_slice(codes), inputs(false), sums, ahead),
            CodeKind::Bf16 => {
                FloatPanel::Bf16(cast_slice(codes)).accumulate(
                    s,
                    inputs(s.has_pairs()),
                    sums,
                    ahead,
                );
            }
            CodeKind::E4m3 if rows.len() == 1 => {
                let mut unscaled = [[[0.0; LANES]; 2]];
                tile::<S, E4m3, 1>(s, cast_slice(codes), inputs(false), &mut unscaled, ahead);
                let products = unscaled[0].as_flattened().iter().zip(cast_slice::<_, f32>(header));
                for (sum, (product, scale)) in sums[0].as_flattened_mut().iter_mut().zip(products) {
                    *sum += product * (scale * E4M3_FACTOR);
                }
            }
            CodeKind::E4m3 => {
                let staging = scratch.rest().take(FLOAT_CHUNK / 2 * FloatPanel::PAIR_BYTES);
                let columns = stage_e4m3(s, cast_slice(header), cast_slice(codes), staging);
                columns.accumulate(s, inputs(s.has_pairs()), sums, 0);
            }
            CodeKind::Integer(_) | CodeKind::Codebook => unreachable!("not a floating-point panel"),
        }
    }
}

/// A chunk's scales and codes.
#[inline]
fn split(panel: Panel<'_>, chunk: usize) -> (&[u8], &[u8]) {
    let bytes = &panel.bytes[piece(chunk, panel.layout.chunk_bytes, panel.bytes.len())];
    bytes.split_at(panel.layout.outer_lines * LINE)
}

fn stage_e4m3<'a, S: Simd>(
    s: S,
    scales: &[Lanes],
    pairs: &[[[[u8; LANES]; 2]; 2]],
    staging: &'a mut [u8],
) -> FloatPanel<'a> {
    kernel!(s, {
        FloatPanel::stage(
            s,
            pairs.len(),
            staging,
            #[inline(always)]
            |pair, v| {
                let [first, second] = &pairs[pair][v];
                let scale = s.mul(s.load(&scales[v]), s.splat(E4M3_FACTOR));
                prefetch_past(first, (FLOAT_CHUNK * PANEL_ROWS) as isize);
                [s.mul(s.load_e4m3(first), scale), s.mul(s.load_e4m3(second), scale)]
            },
        )
    })
}

pub(super) fn decode(panel: Panel<'_>, row: usize, out: &mut [f32]) {
    for (chunk, out) in out.chunks_mut(FLOAT_CHUNK).enumerate() {
        let (header, codes) = split(panel, chunk);
        let singles = cast_slice::<_, f32>(codes);
        let halves = cast_slice::<_, u16>(codes);
        for (col, out) in out.iter_mut().enumerate() {
            let at = ((col / 2 * 2 + row / LANES) * 2 + col % 2) * LANES + row % LANES;
            *out = match panel.layout.kind {
                CodeKind::F32 => singles[at],
                CodeKind::F16 => half::f16::from_bits(halves[at]).to_f32(),
                CodeKind::Bf16 => f32::from_bits(
                    u32::from(halves[(col / 2 * PANEL_ROWS + row) * 2 + col % 2]) << 16,
                ),
                _ => decode_e4m3(codes[at]) * cast_slice::<_, f32>(header)[row],
            };
        }
    }
}
