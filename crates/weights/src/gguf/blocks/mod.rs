//! Unpacking GGUF's blocks into rows. Every loop has a fixed length, so that it vectorises.

mod floats;
mod vectors;

use std::ops::Range;

use half::f16;

use crate::plane::{self, Plane};
use crate::{Blob, Code, Format, Matrix, Row, RowSource, Scaling};

/// The matrix whose rows of whole blocks fill `blob`.
pub(super) fn matrix(format: Format, rows: usize, cols: usize, blob: Blob) -> Matrix {
    if format.scaling() == Scaling::None {
        return plane::floats(format, cols, blob);
    }
    Matrix::new(format, rows, cols, Blocks(Plane::new(blob, rows)))
}

struct Blocks(Plane);

impl RowSource for Blocks {
    fn read(&self, index: usize, row: &mut Row) {
        let bytes = &*self.0.row(index);
        if let Code::Vector(codebook) = row.format.code() {
            return vectors::unpack(codebook, bytes, row);
        }
        match row.format {
            Format::Q4_0 | Format::Iq4Nl => unpack_blocks(bytes, row, q4_0),
            Format::Q4_1 => unpack_blocks(bytes, row, q4_1),
            Format::Q5_0 => unpack_blocks(bytes, row, q5_0),
            Format::Q5_1 => unpack_blocks(bytes, row, q5_1),
            Format::Q8 => unpack_blocks(bytes, row, q8_0),
            Format::Q2K => unpack_blocks(bytes, row, q2_k),
            Format::Q3K => unpack_blocks(bytes, row, q3_k),
            Format::Q4K => unpack_blocks(bytes, row, q4_k),
            Format::Q5K => unpack_blocks(bytes, row, q5_k),
            Format::Q6K => unpack_blocks(bytes, row, q6_k),
            Format::Iq4Xs => unpack_blocks(bytes, row, iq4_xs),
            Format::Q1_0 => unpack_blocks(bytes, row, q1_0),
            Format::Q2_0 => unpack_blocks(bytes, row, q2_0),
            Format::Tq1_0 => unpack_blocks(bytes, row, tq1_0),
            Format::Tq2_0 => unpack_blocks(bytes, row, tq2_0),
            Format::Mxfp4 => floats::mxfp4(bytes, row),
            Format::Nvfp4 => floats::nvfp4(bytes, row),
            Format::Fp8 => floats::f8_e4m3(bytes, row),
            format => unreachable!("{format} is not a GGUF block type"),
        }
    }

    fn release(&self, rows: Range<usize>) {
        self.0.release(rows);
    }
}

/// A block's scales. Its format uses only some of them.
#[derive(Default)]
struct BlockScales {
    scale: f16,
    minimum: f16,
    sub_scales: [u8; 16],
    sub_minima: [u8; 16],
}

impl BlockScales {
    /// Writes its groups as block `index` of a row's sub-scales and sub-minima, where it has them.
    #[inline(always)]
    fn store_groups<const GROUPS: usize>(&self, [scales, minima]: [&mut [u8]; 2], index: usize) {
        if let Some(scales) = scales.as_chunks_mut::<GROUPS>().0.get_mut(index) {
            *scales = self.sub_scales.as_chunks().0[0];
        }
        if let Some(minima) = minima.as_chunks_mut::<GROUPS>().0.get_mut(index) {
            *minima = self.sub_minima.as_chunks().0[0];
        }
    }
}

/// Fills `row` by calling `unpack` on each block of `bytes`.
#[inline(always)]
fn unpack_blocks<const BYTES: usize, const CODES: usize>(
    bytes: &[u8],
    row: &mut Row,
    unpack: impl Fn(&[u8; BYTES], &mut [u8; CODES]) -> BlockScales,
) {
    let has_16_groups = row.sub_scales.len() == 16 * row.scales.len();
    let blocks = bytes.as_chunks().0.iter().zip(row.codes.as_chunks_mut().0);
    for (index, (block, codes)) in blocks.enumerate() {
        let scales = unpack(block, codes);
        row.scales[index] = scales.scale;
        if let Some(minimum) = row.minima.get_mut(index) {
            *minimum = scales.minimum;
        }
        if CODES == Scaling::NESTED_BLOCK {
            let planes = [&mut row.sub_scales[..], &mut row.sub_minima[..]];
            if has_16_groups {
                scales.store_groups::<16>(planes, index);
            } else {
                scales.store_groups::<8>(planes, index);
            }
        }
    }
}

#[inline(always)]
fn half_at(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([block[at], block[at + 1]])
}

/// Unpacks fields of `BITS` bits. Each run of `RUN` bytes holds `8 / BITS` runs of codes, the first
/// in the bytes' lowest bits. Each code becomes `place(code, field)`.
#[inline(always)]
fn spread<const RUN: usize, const BITS: usize>(
    packed: &[u8],
    codes: &mut [u8],
    place: impl Fn(u8, u8) -> u8,
) {
    let runs = codes.as_chunks_mut::<RUN>().0;
    for (index, &bytes) in packed.as_chunks::<RUN>().0.iter().enumerate() {
        for field in 0..8 / BITS {
            // Indices, since the compiler splits an iterator's first item off the vector.
            let run = &mut runs[index * (8 / BITS) + field];
            for at in 0..RUN {
                run[at] = place(run[at], bytes[at] >> (field * BITS) & ((1 << BITS) - 1));
            }
        }
    }
}

#[inline(always)]
fn low_bits<const RUN: usize, const BITS: usize>(packed: &[u8], codes: &mut [u8]) {
    spread::<RUN, BITS>(packed, codes, |_, field| field);
}

/// `low_bits::<16, 4>`, whose loops are so short that the compiler leaves them scalar.
#[inline(always)]
fn nibbles(packed: &[u8], codes: &mut [u8]) {
    const LOW: u128 = u128::from_le_bytes([15; 16]);
    let runs = codes.as_chunks_mut().0;
    for (index, &bytes) in packed.as_chunks().0.iter().enumerate() {
        let both = u128::from_le_bytes(bytes);
        runs[2 * index] = (both & LOW).to_le_bytes();
        runs[2 * index + 1] = (both >> 4 & LOW).to_le_bytes();
    }
}

#[inline(always)]
fn high_bits<const RUN: usize, const BITS: usize>(packed: &[u8], shift: u8, codes: &mut [u8]) {
    spread::<RUN, BITS>(packed, codes, |code, field| code | field << shift);
}

#[inline(always)]
fn q4_0(block: &[u8; 18], codes: &mut [u8; 32]) -> BlockScales {
    nibbles(&block[2..], codes);
    BlockScales { scale: half_at(block, 0), ..BlockScales::default() }
}

/// The file adds its minimum, and a row subtracts it.
#[inline(always)]
fn q4_1(block: &[u8; 20], codes: &mut [u8; 32]) -> BlockScales {
    nibbles(&block[4..], codes);
    BlockScales { scale: half_at(block, 0), minimum: -half_at(block, 2), ..BlockScales::default() }
}

#[inline(always)]
fn q5_0(block: &[u8; 22], codes: &mut [u8; 32]) -> BlockScales {
    nibbles(&block[6..], codes);
    plane::add_fifth_bits(&block[2..6], codes);
    BlockScales { scale: half_at(block, 0), ..BlockScales::default() }
}

#[inline(always)]
fn q5_1(block: &[u8; 24], codes: &mut [u8; 32]) -> BlockScales {
    nibbles(&block[8..], codes);
    plane::add_fifth_bits(&block[4..8], codes);
    BlockScales { scale: half_at(block, 0), minimum: -half_at(block, 2), ..BlockScales::default() }
}

#[inline(always)]
fn q8_0(block: &[u8; 34], codes: &mut [u8; 32]) -> BlockScales {
    *codes = std::array::from_fn(|index| block[2 + index] ^ 0x80);
    BlockScales { scale: half_at(block, 0), ..BlockScales::default() }
}

#[inline(always)]
fn q1_0(block: &[u8; 18], codes: &mut [u8; 128]) -> BlockScales {
    for (eight, &bits) in codes.as_chunks_mut().0.iter_mut().zip(&block[2..]) {
        *eight = plane::spread_bits(bits).to_le_bytes();
    }
    BlockScales { scale: half_at(block, 0), ..BlockScales::default() }
}

#[inline(always)]
fn q2_0(block: &[u8; 18], codes: &mut [u8; 64]) -> BlockScales {
    low_bits::<1, 2>(&block[2..], codes);
    mirrored(half_at(block, 0), codes)
}

/// A byte is a fraction of 256, whose digits in base 3 are the codes.
#[inline(always)]
fn tq1_0(block: &[u8; 54], codes: &mut [u8; 256]) -> BlockScales {
    for (bytes, columns) in [(0..32, 0..160), (32..48, 160..240), (48..52, 240..256)] {
        for (run, power) in codes[columns].chunks_mut(bytes.len()).zip([1, 3, 9, 27, 81]) {
            for (code, byte) in run.iter_mut().zip(&block[bytes.clone()]) {
                *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
            }
        }
    }
    mirrored(half_at(block, 52), codes)
}

#[inline(always)]
fn tq2_0(block: &[u8; 66], codes: &mut [u8; 256]) -> BlockScales {
    low_bits::<32, 2>(&block[..64], codes);
    mirrored(half_at(block, 64), codes)
}

/// The file's two-bit levels run from -1 to 2, and a row's from -2 to 1, so both they and the scale
/// are negated.
#[inline(always)]
fn mirrored(scale: f16, codes: &mut [u8]) -> BlockScales {
    for code in codes {
        *code ^= 3;
    }
    BlockScales { scale: -scale, ..BlockScales::default() }
}

#[inline(always)]
fn q2_k(block: &[u8; 84], codes: &mut [u8; 256]) -> BlockScales {
    low_bits::<32, 2>(&block[16..80], codes);
    BlockScales {
        scale: half_at(block, 80),
        minimum: half_at(block, 82),
        sub_scales: std::array::from_fn(|group| block[group] & 15),
        sub_minima: std::array::from_fn(|group| block[group] >> 4),
    }
}

#[inline(always)]
fn q3_k(block: &[u8; 110], codes: &mut [u8; 256]) -> BlockScales {
    low_bits::<32, 2>(&block[32..96], codes);
    high_bits::<32, 1>(&block[..32], 2, codes);
    let mut biased = [0; 16];
    low_bits::<8, 4>(&block[96..104], &mut biased);
    high_bits::<4, 2>(&block[104..108], 4, &mut biased);
    BlockScales { scale: half_at(block, 108), sub_scales: unbias(biased), ..BlockScales::default() }
}

#[inline(always)]
fn q4_k(block: &[u8; 144], codes: &mut [u8; 256]) -> BlockScales {
    low_bits::<32, 4>(&block[16..], codes);
    six_bit_pairs(block)
}

#[inline(always)]
fn q5_k(block: &[u8; 176], codes: &mut [u8; 256]) -> BlockScales {
    low_bits::<32, 4>(&block[48..], codes);
    high_bits::<32, 1>(&block[16..48], 4, codes);
    six_bit_pairs(block)
}

#[inline(always)]
fn q6_k(block: &[u8; 210], codes: &mut [u8; 256]) -> BlockScales {
    low_bits::<64, 4>(&block[..128], codes);
    high_bits::<32, 2>(&block[128..192], 4, codes);
    let sub_scales = std::array::from_fn(|group| block[192 + group]);
    BlockScales { scale: half_at(block, 208), sub_scales, ..BlockScales::default() }
}

#[inline(always)]
fn iq4_xs(block: &[u8; 136], codes: &mut [u8; 256]) -> BlockScales {
    nibbles(&block[8..], codes);
    let mut biased = [0; 16];
    low_bits::<1, 4>(&block[4..8], &mut biased);
    high_bits::<1, 2>(&block[2..4], 4, &mut biased);
    BlockScales { scale: half_at(block, 0), sub_scales: unbias(biased), ..BlockScales::default() }
}

#[inline(always)]
fn unbias(sub_scales: [u8; 16]) -> [u8; 16] {
    sub_scales.map(|biased| biased.wrapping_sub(32))
}

/// The first 16 bytes of Q4_K and Q5_K. Groups 0 to 3 have a byte each for scale and minimum;
/// groups 4 to 7 have a nibble each, topped by those bytes' two spare bits.
#[inline(always)]
fn six_bit_pairs(block: &[u8]) -> BlockScales {
    let four = |at: usize| u32::from_le_bytes(block.as_chunks().0[at / 4]);
    let eight = |first: u32, low: u32| {
        let last = low & 0x0f0f_0f0f | first >> 2 & 0x3030_3030;
        (u128::from(first & 0x3f3f_3f3f) | u128::from(last) << 32).to_le_bytes()
    };
    BlockScales {
        scale: half_at(block, 0),
        minimum: half_at(block, 2),
        sub_scales: eight(four(4), four(12)),
        sub_minima: eight(four(8), four(12) >> 4),
    }
}
