//! Inputs rounded to 8 bits, for products with integer codes.
//!
//! A trained model has a few channels that are tens of times larger than the rest, and a block's
//! largest value sets the scale for all 32. Those few blocks would cause most of a product's error,
//! so what rounding leaves of them is rounded again, as a *remainder* that is multiplied too.

use bytemuck::{Pod, Zeroable};

use super::codes::QUADS;
use super::layout::{BLOCK, INTEGER_CHUNK};
use crate::simd::{LANES, Math, ROUNDER, Simd};

/// A block gets a remainder if its scale is this many times the geometric mean of its row's. On
/// SmolLM2 that is about one block in eight, and removes four fifths of the error.
const OUTLIER: f32 = 2.0;
/// Keeps the reciprocal finite for a block of zeros.
const LEAST_PEAK: f32 = 1e-30;

/// 32 values rounded to 8 bits, with the sums that weights' offsets are multiplied by.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Int8Block {
    /// The levels, four to a word.
    pub(super) quads: [u32; QUADS],
    pub(super) scale: f32,
    /// -128 times the sum of the levels, which cancels the bias of 8-bit weights.
    pub(super) unbias: u32,
    /// The sum of the rounded values.
    pub(super) total: f32,
    /// The same for each half.
    pub(super) halves: [f32; 2],
}

/// One row's part of an integer chunk.
pub(super) type Int8Blocks = [Int8Block; INTEGER_CHUNK / BLOCK];
/// A bit for each of [`Int8Blocks`] that has a remainder.
pub(super) type RemainderMarks = u8;

/// Every row's part of an integer chunk.
#[derive(Clone, Copy)]
pub(super) struct Int8Chunk<'a> {
    pub(super) blocks: &'a [Int8Blocks],
    /// Stale unless marked.
    pub(super) remainders: &'a [Int8Blocks],
    pub(super) marks: &'a [RemainderMarks],
}

impl Int8Block {
    /// Adds nothing to a product.
    pub(super) const ZERO: Self =
        Self { quads: [0; QUADS], scale: 0.0, unbias: 0, total: 0.0, halves: [0.0; 2] };

    #[inline(always)]
    pub(super) fn round<S: Simd>(&mut self, s: S, x: [S::F; 2]) {
        let peak = s.largest(s.max(s.abs(x[0]), s.abs(x[1]))).max(LEAST_PEAK);
        let scale = peak * (1.0 / 127.0);
        let inverse = s.splat(127.0 / peak);
        let bytes: &mut [[u8; LANES]; 2] = bytemuck::cast_mut(&mut self.quads);
        let levels = [s.round(s.mul(x[0], inverse)), s.round(s.mul(x[1], inverse))];
        s.narrow(&mut bytes[0], levels[0]);
        s.narrow(&mut bytes[1], levels[1]);
        // Each half's sum is below 2048, so one exact float carries both through the lanes.
        let both = s.total(s.fma(levels[1], s.splat(4096.0), levels[0]));
        let second = (both * (1.0 / 4096.0) + ROUNDER) - ROUNDER;
        let sums = [both - 4096.0 * second, second];
        let sum = sums[0] + sums[1];
        self.scale = scale;
        self.unbias = ROUNDER.to_bits().wrapping_sub((sum + ROUNDER).to_bits()) << 7;
        self.total = scale * sum;
        self.halves = [scale * sums[0], scale * sums[1]];
    }

    /// What this block lacks of the values that it was rounded from.
    #[inline(always)]
    pub(super) fn remainder<S: Simd>(&self, s: S, mut x: [S::F; 2]) -> [S::F; 2] {
        let bytes: &[[u8; LANES]; 2] = bytemuck::cast_ref(&self.quads);
        for (x, bytes) in x.iter_mut().zip(bytes) {
            *x = s.fma(s.convert(s.load_i8(bytes)), s.splat(-self.scale), *x);
        }
        x
    }
}

/// Finds the scale above which a row's blocks get remainders.
#[derive(Default)]
pub(super) struct Outliers {
    /// The sum of the scales' bits, which are nearly their logarithms.
    bits: u64,
    blocks: u64,
}

impl Outliers {
    #[inline(always)]
    pub(super) fn count(&mut self, block: &Int8Block) {
        // Blocks of zeros would make outliers of all the others.
        if block.scale > LEAST_PEAK {
            self.bits += u64::from(block.scale.to_bits());
            self.blocks += 1;
        }
    }

    #[inline(always)]
    pub(super) fn limit(&self) -> f32 {
        let mean = self.bits.checked_div(self.blocks);
        mean.map_or(f32::INFINITY, |bits| OUTLIER * f32::from_bits(bits as u32))
    }
}
