//! AVX2: a vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{LANES, Lanes, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx2 {
    stream_ahead: isize,
}

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        // Intel's processors stop fetching ahead at every 4 KiB. AMD's go on, and go further
        // without help.
        let is_intel = __cpuid(0).ebx == u32::from_le_bytes(*b"Genu");
        present.then_some(Self { stream_ahead: if is_intel { 4096 } else { 0 } })
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn largest_of_eight(value: __m256) -> f32 {
    let four = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps::<1>(value));
    let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
}

/// Moves the exponent and mantissa under half precision's, and clears the spare copy of the sign.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn e4m3_as_f16(codes: &[u8; LANES]) -> __m256i {
    let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytemuck::cast(*codes)));
    _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted)
}

#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut words: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) words, options(nostack, preserves_flags)) };
    words
}

/// Applies an intrinsic to both halves of its vector arguments.
macro_rules! both {
    ($intrinsic:ident($($vector:expr),* $(; $same:expr)?)) => {
        [$intrinsic($($vector[0]),* $(, $same)?), $intrinsic($($vector[1]),* $(, $same)?)]
    };
}

type F = [__m256; 2];
type I = [__m256i; 2];

impl Simd for Avx2 {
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

    #[inline(always)]
    fn stream_ahead(self) -> isize {
        self.stream_ahead
    }

    #[inline(always)]
    fn dot_bytes(self, sums: I, weights: I, inputs: I) -> I {
        // SAFETY: `detect` found AVX2.
        let sizes = unsafe { both!(_mm256_abs_epi8(weights)) };
        // SAFETY: `detect` found AVX2.
        let signed = unsafe { both!(_mm256_sign_epi8(inputs, weights)) };
        // With the signs moved to the inputs, two products always fit 16 bits.
        self.close_run(sums, self.dot_codes(self.open_run(sums), sizes, signed))
    }

    intrinsics! {
        fn splat(value: f32) -> F { [_mm256_set1_ps(value); 2] }
        fn load(from: &Lanes) -> F { [_mm256_loadu_ps(from.as_ptr()), _mm256_loadu_ps(from[8..].as_ptr())] }
        fn store(to: &mut Lanes, value: F) {
            _mm256_storeu_ps(to.as_mut_ptr(), value[0]);
            _mm256_storeu_ps(to[8..].as_mut_ptr(), value[1]);
        }
        fn add(a: F, b: F) -> F { both!(_mm256_add_ps(a, b)) }
        fn sub(a: F, b: F) -> F { both!(_mm256_sub_ps(a, b)) }
        fn mul(a: F, b: F) -> F { both!(_mm256_mul_ps(a, b)) }
        fn div(a: F, b: F) -> F { both!(_mm256_div_ps(a, b)) }
        fn fma(a: F, b: F, c: F) -> F { both!(_mm256_fmadd_ps(a, b, c)) }
        fn max(a: F, b: F) -> F { both!(_mm256_max_ps(a, b)) }
        fn min(a: F, b: F) -> F { both!(_mm256_min_ps(a, b)) }
        fn total(value: F) -> f32 {
            let eight = _mm256_add_ps(value[0], value[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(value: F) -> f32 { largest_of_eight(_mm256_max_ps(value[0], value[1])) }

        fn bits(value: F) -> I { both!(_mm256_castps_si256(value)) }
        fn with_bits(bits: I) -> F { both!(_mm256_castsi256_ps(bits)) }
        fn convert(words: I) -> F { both!(_mm256_cvtepi32_ps(words)) }
        fn narrow(to: &mut [u8; LANES], value: F) {
            let [low, high] = both!(_mm256_cvtps_epi32(value));
            let shorts = _mm256_packs_epi32(low, high);
            let bytes = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256::<1>(shorts));
            _mm_storeu_si128(to.as_mut_ptr().cast(), _mm_shuffle_epi32::<0b11_01_10_00>(bytes));
        }
        fn load_f16(from: &[u16; LANES]) -> F {
            let halves = [_mm_loadu_si128(from.as_ptr().cast()), _mm_loadu_si128(from[8..].as_ptr().cast())];
            both!(_mm256_cvtph_ps(halves))
        }
        fn load_i8(from: &[u8; LANES]) -> I {
            let halves = [_mm_loadl_epi64(from.as_ptr().cast()), _mm_loadl_epi64(from[8..].as_ptr().cast())];
            both!(_mm256_cvtepi8_epi32(halves))
        }
        fn load_e4m3(from: &[u8; LANES]) -> F {
            let all = e4m3_as_f16(from);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(all)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(all))]
        }

        fn splat_word(word: u32) -> I { [_mm256_set1_epi32(word as i32); 2] }
        fn add_words(a: I, b: I) -> I { both!(_mm256_add_epi32(a, b)) }
        fn and(a: I, b: I) -> I { both!(_mm256_and_si256(a, b)) }
        fn or(a: I, b: I) -> I { both!(_mm256_or_si256(a, b)) }
        fn shl(words: I, count: u32) -> I { both!(_mm256_sll_epi32(words; _mm_cvtsi32_si128(count as i32))) }
        fn shr(words: I, count: u32) -> I { both!(_mm256_srl_epi32(words; _mm_cvtsi32_si128(count as i32))) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            let table = [_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())); 2];
            both!(_mm256_shuffle_epi8(table, bytes))
        }

        fn pin(words: I) -> I { both!(pin(words)) }
        fn open_run(_sums: I) -> I { [_mm256_setzero_si256(); 2] }
        fn dot_codes(run: I, codes: I, inputs: I) -> I {
            let products = both!(_mm256_maddubs_epi16(codes, inputs));
            both!(_mm256_add_epi16(run, products))
        }
        fn close_run(sums: I, run: I) -> I {
            let widened = both!(_mm256_madd_epi16(run; _mm256_set1_epi16(1)));
            both!(_mm256_add_epi32(sums, widened))
        }
    }
}
