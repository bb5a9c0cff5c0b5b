//! Turns a chunk's scales, however its format nests them, into two floats per group and row.

use bytemuck::{Pod, Zeroable};
use ninfer_weights::{Code, Format, Scaling};

use super::Sums;
use super::codes::{Codes, E2M1_ZERO};
use super::layout::{INTEGER_CHUNK, has_nibble_scales};
use crate::simd::{LANES, Math, Simd};

/// A weight is `code * scale + offset`. Levels that fill a byte have no offset.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Affine {
    pub(super) scale: Sums,
    pub(super) offset: Sums,
}

/// One entry for each [`Codes::GROUP`] of a chunk.
pub(super) type Scales = [Affine; INTEGER_CHUNK / 16];

/// What a chunk's scales mean, worked out once for a strip.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    scaling: Scaling,
    nibbles: bool,
    /// The code that stands for zero.
    pub(super) zero: u8,
}

impl Reader {
    #[inline(always)]
    pub(super) fn new(format: Format) -> Self {
        let zero = match format.code() {
            Code::Int { zero, .. } => zero,
            Code::E2m1 => E2M1_ZERO,
            _ => 0,
        };
        Self { scaling: format.scaling(), nibbles: has_nibble_scales(format), zero }
    }

    /// Fills the first `groups` entries of `scales`.
    #[inline(always)]
    pub(super) fn read<S: Simd, C: Codes>(
        self,
        s: S,
        bytes: &[u8],
        groups: usize,
        scales: &mut Scales,
    ) {
        let halves: &[[[u16; LANES]; 2]] = bytemuck::cast_slice(bytes);
        let small: &[[[u8; LANES]; 2]] = bytemuck::cast_slice(bytes);
        let less_zero = s.splat(-f32::from(self.zero));
        macro_rules! fill {
            (|$group:ident, $v:ident| $scale:expr, $minimum:expr) => {
                for ($group, affine) in scales[..groups].iter_mut().enumerate() {
                    for $v in 0..2 {
                        let scale = $scale;
                        s.store(&mut affine.scale[$v], scale);
                        if C::RUN > 0 {
                            let offset = match $minimum {
                                Some(minimum) => s.sub(s.zero(), minimum),
                                None => s.mul(scale, less_zero),
                            };
                            s.store(&mut affine.offset[$v], offset);
                        }
                    }
                }
            };
        }
        match self.scaling {
            Scaling::Grouped { group, minima: false } => {
                let repeats = (group / (4 * C::GROUP)).ilog2();
                fill!(|g, v| s.load_f16(&halves[g >> repeats][v]), None);
            }
            Scaling::Grouped { minima: true, .. } => {
                fill!(
                    |g, v| s.load_f16(&halves[2 * g][v]),
                    Some(s.load_f16(&halves[2 * g + 1][v]))
                );
            }
            Scaling::Nested { minima: false, .. } => {
                fill!(|g, v| nested(s, &halves[0][v], s.load_i8(&small[2 + g][v])), None);
            }
            Scaling::Nested { .. } if self.nibbles => {
                let low = s.splat_word(15);
                fill!(
                    |g, v| nested(s, &halves[0][v], s.and(s.load_i8(&small[4 + g][v]), low)),
                    Some(nested(
                        s,
                        &halves[1][v],
                        s.and(s.shr(s.load_i8(&small[4 + g][v]), 4), low)
                    ))
                );
            }
            // Sub-minima have six bits, so their sign is clear.
            Scaling::Nested { .. } => fill!(
                |g, v| nested(s, &halves[0][v], s.load_i8(&small[4 + 2 * g][v])),
                Some(nested(s, &halves[1][v], s.load_i8(&small[5 + 2 * g][v])))
            ),
            _ => {
                let outer: &Sums = bytemuck::from_bytes(&bytes[..size_of::<Sums>()]);
                fill!(|g, v| s.mul(s.load(&outer[v]), s.load_e4m3(&small[4 + g][v])), None);
            }
        }
    }
}

#[inline(always)]
fn nested<S: Simd>(s: S, outer: &[u16; LANES], inner: S::I) -> S::F {
    s.mul(s.load_f16(outer), s.convert(inner))
}
