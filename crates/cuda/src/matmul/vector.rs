//! Sixteen bytes, with the few operations that repacking needs. The compiler does not find these
//! shuffles in scalar code, so x86-64 names them in SSE2, which all its processors have.

#[cfg(not(target_arch = "x86_64"))]
pub(super) use portable::Vector;
#[cfg(target_arch = "x86_64")]
pub(super) use sse2::Vector;

#[cfg(any(test, not(target_arch = "x86_64")))]
mod portable {
    use std::array;

    #[derive(Clone, Copy)]
    pub(crate) struct Vector([u8; 16]);

    impl Vector {
        pub(crate) fn new(bytes: [u8; 16]) -> Self {
            Self(bytes)
        }

        pub(crate) fn words(self) -> [u32; 4] {
            array::from_fn(|word| u32::from_le_bytes(self.0.as_chunks().0[word]))
        }

        pub(crate) fn xor(self, other: Self) -> Self {
            Self(array::from_fn(|at| self.0[at] ^ other.0[at]))
        }

        /// Moves `bits` bits of each byte, and clears the others.
        pub(crate) fn move_field(self, bits: usize, from: usize, to: usize) -> Self {
            Self(self.0.map(|byte| (byte >> from & u8::MAX >> (8 - bits)) << to))
        }

        /// Bytes 0, 8, 1, 9 and so on.
        pub(crate) fn zip_halves(self) -> Self {
            Self(array::from_fn(|at| self.0[at / 2 + at % 2 * 8]))
        }

        /// The words of both, in turns.
        pub(crate) fn zip_words(self, other: Self) -> [Self; 2] {
            let byte = |at: usize| [self, other][at / 4 % 2].0[at / 8 * 4 + at % 4];
            [0, 16].map(|first| Self(array::from_fn(|at| byte(first + at))))
        }
    }
}

/// The same operations.
#[cfg(target_arch = "x86_64")]
mod sse2 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    #[derive(Clone, Copy)]
    pub(crate) struct Vector(__m128i);

    impl Vector {
        #[inline(always)]
        pub(crate) fn new(bytes: [u8; 16]) -> Self {
            // SAFETY: both types are 16 bytes of any value.
            Self(unsafe { transmute::<[u8; 16], __m128i>(bytes) })
        }

        #[inline(always)]
        pub(crate) fn words(self) -> [u32; 4] {
            // SAFETY: both types are 16 bytes of any value.
            unsafe { transmute::<__m128i, [u32; 4]>(self.0) }
        }

        #[inline(always)]
        pub(crate) fn xor(self, other: Self) -> Self {
            // SAFETY: it needs only SSE2.
            Self(unsafe { _mm_xor_si128(self.0, other.0) })
        }

        #[inline(always)]
        pub(crate) fn move_field(self, bits: usize, from: usize, to: usize) -> Self {
            let mask = Self::new([u8::MAX >> (8 - bits) << to; 16]).0;
            // SAFETY: these need only SSE2.
            Self(unsafe {
                let distance = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
                // Bits that cross into the next byte fall outside the mask.
                let moved = if from > to {
                    _mm_srl_epi16(self.0, distance)
                } else {
                    _mm_sll_epi16(self.0, distance)
                };
                _mm_and_si128(moved, mask)
            })
        }

        #[inline(always)]
        pub(crate) fn zip_halves(self) -> Self {
            // SAFETY: these need only SSE2.
            Self(unsafe { _mm_unpacklo_epi8(self.0, _mm_unpackhi_epi64(self.0, self.0)) })
        }

        #[inline(always)]
        pub(crate) fn zip_words(self, other: Self) -> [Self; 2] {
            let (a, b) = (self.0, other.0);
            // SAFETY: these need only SSE2.
            unsafe { [Self(_mm_unpacklo_epi32(a, b)), Self(_mm_unpackhi_epi32(a, b))] }
        }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::{portable, sse2};

    #[test]
    fn other_processors_get_the_same_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let bytes = [(); 2].map(|()| rng.u128(..).to_le_bytes());
            let bits = rng.usize(1..=8);
            let [from, to] = [(); 2].map(|()| rng.usize(0..=8 - bits));
            macro_rules! results {
                ($vector:ty) => {{
                    let [a, b] = bytes.map(<$vector>::new);
                    let [low, high] = a.zip_words(b);
                    [a.xor(b), a.move_field(bits, from, to), a.zip_halves(), low, high]
                        .map(<$vector>::words)
                }};
            }
            assert_eq!(results!(portable::Vector), results!(sse2::Vector));
        }
    }
}
