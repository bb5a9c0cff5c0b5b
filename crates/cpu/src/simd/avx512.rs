//! AVX-512: a vector is one register.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{LANES, Lanes, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx512 {
    /// Ice Lake, Tiger Lake and Cascade Lake have VNNI without BF16.
    bf16: bool,
    stream_ahead: isize,
}

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let stream_ahead = super::Avx2::detect()?.stream_ahead();
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then(|| Self { bf16: is_x86_feature_detected!("avx512bf16"), stream_ahead })
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// The intrinsic could not be inlined into kernels that must also run without BF16.
///
/// # Safety
/// The processor must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dot_pairs(mut sums: __m512, a: __m512i, b: __m512i) -> __m512 {
    // SAFETY: the caller vouches for the instruction, which touches only its operands.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "avx512f")]
fn pin(mut words: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) words, options(nostack, preserves_flags)) };
    words
}

type F = __m512;
type I = __m512i;

impl Simd for Avx512 {
    type F = F;
    type I = I;

    const TILE_VECTORS: usize = 2;
    const INTEGER_ROWS: usize = 6;
    const FLOAT_ROWS: usize = 6;
    const BIASED_BYTES: bool = true;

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
    fn has_pairs(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    unsafe fn dot_pairs(self, sums: F, a: I, b: I) -> F {
        // SAFETY: the caller has checked `has_pairs`.
        unsafe { dot_pairs(sums, a, b) }
    }

    intrinsics! {
        fn splat(value: f32) -> F { _mm512_set1_ps(value) }
        fn load(from: &Lanes) -> F { _mm512_loadu_ps(from.as_ptr()) }
        fn store(to: &mut Lanes, value: F) { _mm512_storeu_ps(to.as_mut_ptr(), value) }
        fn add(a: F, b: F) -> F { _mm512_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm512_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm512_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm512_div_ps(a, b) }
        fn fma(a: F, b: F, c: F) -> F { _mm512_fmadd_ps(a, b, c) }
        fn max(a: F, b: F) -> F { _mm512_max_ps(a, b) }
        fn min(a: F, b: F) -> F { _mm512_min_ps(a, b) }
        fn total(value: F) -> f32 { _mm512_reduce_add_ps(value) }
        fn largest(value: F) -> f32 {
            let half = _mm256_max_ps(_mm512_castps512_ps256(value), _mm512_extractf32x8_ps::<1>(value));
            super::avx2::largest_of_eight(half)
        }

        fn bits(value: F) -> I { _mm512_castps_si512(value) }
        fn with_bits(bits: I) -> F { _mm512_castsi512_ps(bits) }
        fn convert(words: I) -> F { _mm512_cvtepi32_ps(words) }
        fn narrow(to: &mut [u8; LANES], value: F) {
            _mm_storeu_si128(to.as_mut_ptr().cast(), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(value)))
        }
        fn load_f16(from: &[u16; LANES]) -> F {
            _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast()))
        }
        fn load_i8(from: &[u8; LANES]) -> I {
            _mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast()))
        }
        fn load_e4m3(from: &[u8; LANES]) -> F { _mm512_cvtph_ps(super::avx2::e4m3_as_f16(from)) }

        fn splat_word(word: u32) -> I { _mm512_set1_epi32(word as i32) }
        fn add_words(a: I, b: I) -> I { _mm512_add_epi32(a, b) }
        fn and(a: I, b: I) -> I { _mm512_and_si512(a, b) }
        fn or(a: I, b: I) -> I { _mm512_or_si512(a, b) }
        fn shl(words: I, count: u32) -> I { _mm512_sll_epi32(words, _mm_cvtsi32_si128(count as i32)) }
        fn shr(words: I, count: u32) -> I { _mm512_srl_epi32(words, _mm_cvtsi32_si128(count as i32)) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        fn pin(words: I) -> I { pin(words) }
        fn dot_bytes(sums: I, weights: I, inputs: I) -> I { _mm512_dpbusd_epi32(sums, weights, inputs) }
    }
}
