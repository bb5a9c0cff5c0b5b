//! The IQ1, IQ2 and IQ3 types, whose blocks of 256 columns hold indices into a codebook.

use half::f16;

use super::half_at;
use crate::{Codebook, Format, Row, Scaling};

/// What a block holds. Its type uses only the start of some arrays.
struct VectorBlock {
    scale: f16,
    /// A group's sub-scale is twice its step, plus one.
    steps: [u8; 16],
    entries: [u16; 64],
    signs: [u8; 32],
}

pub(super) fn unpack(codebook: Codebook, bytes: &[u8], row: &mut Row) {
    match row.format {
        Format::Iq1S => unpack_blocks(codebook, bytes, row, iq1_s),
        Format::Iq1M => unpack_blocks(codebook, bytes, row, iq1_m),
        Format::Iq2Xxs => unpack_blocks(codebook, bytes, row, iq2_xxs),
        Format::Iq2Xs => unpack_blocks(codebook, bytes, row, iq2_xs),
        Format::Iq2S => unpack_blocks(codebook, bytes, row, iq2_s),
        Format::Iq3Xxs => unpack_blocks(codebook, bytes, row, iq3_xxs),
        Format::Iq3S => unpack_blocks(codebook, bytes, row, iq3_s),
        format => unreachable!("{format} has no codebook"),
    }
}

#[inline(always)]
fn unpack_blocks<const BYTES: usize>(
    codebook: Codebook,
    bytes: &[u8],
    row: &mut Row,
    unpack: impl Fn(&[u8; BYTES]) -> VectorBlock,
) {
    const COLS: usize = Scaling::NESTED_BLOCK;
    let groups = row.sub_scales.len() / row.scales.len();
    let runs = COLS / codebook.width();
    for (index, block) in bytes.as_chunks().0.iter().enumerate() {
        let VectorBlock { scale, steps, entries, signs } = unpack(block);
        row.scales[index] = scale;
        let sub_scales = steps.map(|step| 2 * step + 1);
        row.sub_scales[index * groups..][..groups].copy_from_slice(&sub_scales[..groups]);
        row.entries[index * runs..][..runs].copy_from_slice(&entries[..runs]);
        codebook.look_up(&entries, &signs, &mut row.codes[index * COLS..][..COLS]);
    }
}

/// An array whose first `count` items come from `item`.
#[inline(always)]
fn first<T: Copy + Default, const N: usize>(count: usize, item: impl Fn(usize) -> T) -> [T; N] {
    let mut items = [T::default(); N];
    for (index, place) in items[..count].iter_mut().enumerate() {
        *place = item(index);
    }
    items
}

/// Field `index` of bytes that are full of `bits`-bit fields, the lowest first.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1)
}

#[inline(always)]
fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
}

/// The low seven bits are signs, and the eighth makes the number of negative ones even.
#[inline(always)]
fn even_signs(bits: u32) -> u8 {
    // Not every x86-64 processor counts bits, so the compiler would do it the long way.
    const SIGNS: [u8; 128] = {
        let mut signs = [0; 128];
        let mut seven = 0u8;
        while seven < 128 {
            signs[seven as usize] = seven | (seven.count_ones() as u8 & 1) << 7;
            seven += 1;
        }
        signs
    };
    SIGNS[bits as usize & 0x7f]
}

/// A group's word has three high bits for each of four entries, its step, and the sign of its shift.
#[inline(always)]
fn iq1_s(block: &[u8; 50]) -> VectorBlock {
    let word = |group: usize| u16_at(block, 34 + 2 * group);
    let high = |run: usize| word(run / 4) >> (run % 4 * 3) & 7 | word(run / 4) >> 15 << 3;
    VectorBlock {
        scale: half_at(block, 0),
        steps: first(8, |group| (word(group) >> 12 & 7) as u8),
        entries: first(32, |run| u16::from(block[2 + run]) | high(run) << 8),
        signs: [0; 32],
    }
}

/// Each of the last four words has four steps, and above them a nibble of the scale.
#[inline(always)]
fn iq1_m(block: &[u8; 56]) -> VectorBlock {
    let word = |index: usize| u16_at(block, 48 + 2 * index);
    VectorBlock {
        scale: f16::from_bits((0..4).map(|index| word(index) >> 12 << (4 * index)).sum()),
        steps: first(16, |group| (word(group / 4) >> (group % 4 * 3) & 7) as u8),
        entries: first(32, |run| u16::from_le_bytes([block[run], field(&block[32..], 4, run)])),
        signs: [0; 32],
    }
}

/// A group is four entries, and then a word of four times seven signs and its step.
#[inline(always)]
fn iq2_xxs(block: &[u8; 66]) -> VectorBlock {
    let word = |group: usize| u32_at(block, 6 + 8 * group);
    VectorBlock {
        scale: half_at(block, 0),
        steps: first(8, |group| (word(group) >> 28) as u8),
        entries: first(32, |run| block[2 + run / 4 * 8 + run % 4].into()),
        signs: first(32, |run| even_signs(word(run / 4) >> (run % 4 * 7))),
    }
}

#[inline(always)]
fn iq2_xs(block: &[u8; 74]) -> VectorBlock {
    let word = |run: usize| u16_at(block, 2 + 2 * run);
    VectorBlock {
        scale: half_at(block, 0),
        steps: first(16, |group| field(&block[66..], 4, group)),
        entries: first(32, |run| word(run) & 511),
        signs: first(32, |run| even_signs((word(run) >> 9).into())),
    }
}

#[inline(always)]
fn iq2_s(block: &[u8; 82]) -> VectorBlock {
    VectorBlock {
        scale: half_at(block, 0),
        steps: first(16, |group| field(&block[74..], 4, group)),
        entries: first(32, |run| u16::from_le_bytes([block[2 + run], field(&block[66..], 2, run)])),
        signs: first(32, |run| block[34 + run]),
    }
}

/// After the entries, each group has a word like IQ2_XXS's.
#[inline(always)]
fn iq3_xxs(block: &[u8; 98]) -> VectorBlock {
    let word = |group: usize| u32_at(block, 66 + 4 * group);
    VectorBlock {
        scale: half_at(block, 0),
        steps: first(8, |group| (word(group) >> 28) as u8),
        entries: first(64, |run| block[2 + run].into()),
        signs: first(32, |eight| even_signs(word(eight / 4) >> (eight % 4 * 7))),
    }
}

#[inline(always)]
fn iq3_s(block: &[u8; 110]) -> VectorBlock {
    let entry = |run: usize| u16::from_le_bytes([block[2 + run], field(&block[66..], 1, run)]);
    VectorBlock {
        scale: half_at(block, 0),
        steps: first(8, |group| field(&block[106..], 4, group)),
        entries: first(64, entry),
        signs: first(32, |eight| block[74 + eight]),
    }
}
