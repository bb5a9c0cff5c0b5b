//! NEON with the dot-product extension: a vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{LANES, Lanes, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[target_feature(enable = "neon,dotprod")]
fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// The intrinsic is not yet stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only its operands.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Eight half-precision values in single precision.
#[inline]
#[target_feature(enable = "neon")]
fn widen(halves: uint16x8_t) -> [float32x4_t; 2] {
    let (low, high);
    // SAFETY: both instructions are part of NEON, and touch only their operands.
    unsafe {
        asm!(
            "fcvtl {low:v}.4s, {halves:v}.4h",
            "fcvtl2 {high:v}.4s, {halves:v}.8h",
            low = out(vreg) low, high = lateout(vreg) high, halves = in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

/// Evaluates an expression for each quarter of a vector.
macro_rules! quarters {
    (|$q:ident| $value:expr) => {
        [
            {
                let $q = 0;
                $value
            },
            {
                let $q = 1;
                $value
            },
            {
                let $q = 2;
                $value
            },
            {
                let $q = 3;
                $value
            },
        ]
    };
}

type F = [float32x4_t; 4];
type I = [uint32x4_t; 4];

impl Simd for Neon {
    type F = F;
    type I = I;

    const TILE_VECTORS: usize = 1;
    const INTEGER_ROWS: usize = 4;
    const FLOAT_ROWS: usize = 6;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found these features.
        unsafe { enter(body) }
    }

    intrinsics! {
        fn splat(value: f32) -> F { [vdupq_n_f32(value); 4] }
        fn load(from: &Lanes) -> F { quarters!(|q| vld1q_f32(from[4 * q..].as_ptr())) }
        fn store(to: &mut Lanes, value: F) { quarters!(|q| vst1q_f32(to[4 * q..].as_mut_ptr(), value[q])); }
        fn add(a: F, b: F) -> F { quarters!(|q| vaddq_f32(a[q], b[q])) }
        fn sub(a: F, b: F) -> F { quarters!(|q| vsubq_f32(a[q], b[q])) }
        fn mul(a: F, b: F) -> F { quarters!(|q| vmulq_f32(a[q], b[q])) }
        fn div(a: F, b: F) -> F { quarters!(|q| vdivq_f32(a[q], b[q])) }
        fn fma(a: F, b: F, c: F) -> F { quarters!(|q| vfmaq_f32(c[q], a[q], b[q])) }
        fn max(a: F, b: F) -> F { quarters!(|q| vmaxq_f32(a[q], b[q])) }
        fn min(a: F, b: F) -> F { quarters!(|q| vminq_f32(a[q], b[q])) }
        fn total(v: F) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(v[0], v[1]), vaddq_f32(v[2], v[3]))) }
        fn largest(v: F) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(v[0], v[1]), vmaxq_f32(v[2], v[3]))) }

        fn bits(value: F) -> I { quarters!(|q| vreinterpretq_u32_f32(value[q])) }
        fn with_bits(bits: I) -> F { quarters!(|q| vreinterpretq_f32_u32(bits[q])) }
        fn convert(words: I) -> F { quarters!(|q| vcvtq_f32_s32(vreinterpretq_s32_u32(words[q]))) }
        fn narrow(to: &mut [u8; LANES], value: F) {
            let [a, b, c, d] = quarters!(|q| vmovn_s32(vcvtnq_s32_f32(value[q])));
            let bytes = vcombine_s8(vmovn_s16(vcombine_s16(a, b)), vmovn_s16(vcombine_s16(c, d)));
            vst1q_s8(to.as_mut_ptr().cast(), bytes);
        }
        fn load_f16(from: &[u16; LANES]) -> F {
            let [a, b] = widen(vld1q_u16(from.as_ptr()));
            let [c, d] = widen(vld1q_u16(from[8..].as_ptr()));
            [a, b, c, d]
        }
        fn load_i8(from: &[u8; LANES]) -> I {
            let bytes = vld1q_s8(from.as_ptr().cast());
            let (low, high) = (vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
            let shorts = [vget_low_s16(low), vget_high_s16(low), vget_low_s16(high), vget_high_s16(high)];
            quarters!(|q| vreinterpretq_u32_s32(vmovl_s16(shorts[q])))
        }
        fn load_e4m3(from: &[u8; LANES]) -> F {
            let bytes = vld1q_s8(from.as_ptr().cast());
            let spare_sign = vdupq_n_u16(0x4000);
            let [a, b] = widen(vbicq_u16(vreinterpretq_u16_s16(vshll_n_s8::<7>(vget_low_s8(bytes))), spare_sign));
            let [c, d] = widen(vbicq_u16(vreinterpretq_u16_s16(vshll_high_n_s8::<7>(bytes)), spare_sign));
            [a, b, c, d]
        }

        fn splat_word(word: u32) -> I { [vdupq_n_u32(word); 4] }
        fn add_words(a: I, b: I) -> I { quarters!(|q| vaddq_u32(a[q], b[q])) }
        fn and(a: I, b: I) -> I { quarters!(|q| vandq_u32(a[q], b[q])) }
        fn or(a: I, b: I) -> I { quarters!(|q| vorrq_u32(a[q], b[q])) }
        fn shl(words: I, count: u32) -> I { quarters!(|q| vshlq_u32(words[q], vdupq_n_s32(count as i32))) }
        fn shr(words: I, count: u32) -> I { quarters!(|q| vshlq_u32(words[q], vdupq_n_s32(-(count as i32)))) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            quarters!(|q| vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(bytes[q]))))
        }
        fn dot_bytes(sums: I, weights: I, inputs: I) -> I { quarters!(|q| signed_dot(sums[q], weights[q], inputs[q])) }
    }
}
