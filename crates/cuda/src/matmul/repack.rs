//! Turns 16 unpacked rows into a row block of tiles, in the order that kernels/cuda/formats/ reads.

use std::array;

use half::{bf16, f16};
use ninfer_weights::{Code, Row, Scaling};

use super::layout::{TILE_COLS, TILE_ROWS, TileLayout};

/// FP4 tensor cores take a scale's sign as zero, so a negative scale's sign moves into its codes.
pub(crate) fn unsign_scales(row: &mut Row) {
    if row.format.scaling() != Scaling::E4m3Per16 {
        return;
    }
    let groups = row.sub_scales.iter_mut().zip(row.codes.chunks_mut(16));
    for (scale, codes) in groups.filter(|(scale, _)| **scale >= 0x80) {
        *scale &= 0x7f;
        for code in codes {
            *code ^= 8;
        }
    }
}

/// Fills the zeroed words of one row block. Rows g and g + 8 share lanes, so they are packed together.
pub(crate) fn row_block(rows: &[Row; TILE_ROWS], words: &mut [u32]) {
    let layout = TileLayout::of(rows[0].format);
    for (index, tile) in words.chunks_exact_mut(layout.tile_bytes() / 4).enumerate() {
        if let Some(planes) = layout.codebook_planes() {
            planes.pack(rows, index, bytemuck::cast_slice_mut(tile));
            continue;
        }
        let (codes, records) = tile.split_at_mut(layout.code_bytes() / 4);
        for g in 0..8 {
            let pair = [&rows[g], &rows[g + 8]];
            pack_codes(pair, index, g, codes);
            let count = 2 * layout.record_words();
            let pair = pair.map(|row| record(row, index));
            for word in 0..count {
                records[place(8, count, g, word)] = pair[word % 2][word / 2];
            }
        }
    }
}

/// Where `load_words` of codes.cuh finds one of an owner's `count` words. An owner is a lane for
/// codes, and four lanes for scales.
#[inline(always)]
fn place(owners: usize, count: usize, owner: usize, word: usize) -> usize {
    let piece = if count.is_multiple_of(4) { 4 } else { 2 };
    (word & !(piece - 1)) * owners + owner * piece + (word & (piece - 1))
}

/// Chunk `index` of `N` values, with zeros past the end.
#[inline(always)]
pub(super) fn padded_chunk<T: Copy + Default, const N: usize>(
    values: &[T],
    index: usize,
) -> [T; N] {
    let rest = values.get(index * N..).unwrap_or_default();
    rest.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [T::default(); N];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    })
}

fn pack_codes(pair: [&Row; 2], tile: usize, g: usize, words: &mut [u32]) {
    let bytes = || [padded_chunk(&pair[0].codes, tile), padded_chunk(&pair[1].codes, tile)];
    match pair[0].format.code() {
        Code::F32 => floats(pair, tile, g, words, |code| bf16::from_f32(f32::from_le_bytes(code))),
        Code::F16 => {
            floats(pair, tile, g, words, |code| bf16::from_f32(f16::from_le_bytes(code).to_f32()));
        }
        Code::Bf16 => floats(pair, tile, g, words, bf16::from_le_bytes),
        Code::Int { bits: 2, .. } => plane::<2>(&bytes(), 0, g, words),
        Code::Int { bits: 3, .. } => planes::<2, 1>(&bytes(), g, words),
        Code::Int { bits: 4, .. } | Code::NonLinear4 | Code::E2m1 => {
            plane::<4>(&bytes(), 0, g, words);
        }
        Code::Int { bits: 5, .. } => planes::<4, 1>(&bytes(), g, words),
        Code::Int { bits: 6, .. } => planes::<4, 2>(&bytes(), g, words),
        Code::Int { .. } => {
            let mut signed = bytes();
            for code in signed.as_flattened_mut() {
                *code ^= 0x80;
            }
            plane::<8>(&signed, 0, g, words);
        }
        Code::E4m3 => plane::<8>(&bytes(), 0, g, words),
        code @ (Code::Sign | Code::Vector(_)) => unreachable!("{code:?} has no plane of codes"),
    }
}

type PairCodes = [[u8; TILE_COLS]; 2];

fn planes<const LOW: usize, const HIGH: usize>(codes: &PairCodes, g: usize, words: &mut [u32]) {
    plane::<LOW>(codes, 0, g, words);
    plane::<HIGH>(codes, LOW, g, &mut words[64 * LOW..]);
}

/// Packs `BITS` bits of each code, from bit `first` on, for lanes 4g to 4g + 3.
#[inline(always)]
fn plane<const BITS: usize>(codes: &PairCodes, first: usize, g: usize, words: &mut [u32]) {
    let mask = u64::from_le_bytes([u8::MAX >> (8 - BITS); 8]);
    let words = &mut words[..64 * BITS];
    for word in 0..2 * BITS {
        // Fields are merged eight columns at a time, before the columns are dealt to the lanes.
        let mut merged = [0u64; 2];
        for field in 0..8 / BITS {
            let quad = word * (8 / BITS) + field;
            let (eights, _) = codes[quad % 2].as_chunks();
            for (half, merged) in merged.iter_mut().enumerate() {
                let eight = u64::from_le_bytes(eights[quad / 2 * 2 + half]);
                *merged |= (eight >> first & mask) << (field * BITS);
            }
        }
        let [left, right] = merged.map(u64::to_le_bytes);
        for t in 0..4 {
            let bytes = [left[2 * t], right[2 * t], left[2 * t + 1], right[2 * t + 1]];
            words[place(32, 2 * BITS, 4 * g + t, word)] = u32::from_le_bytes(bytes);
        }
    }
}

#[inline(always)]
fn floats<const N: usize>(
    pair: [&Row; 2],
    tile: usize,
    g: usize,
    words: &mut [u32],
    to_bf16: impl Fn([u8; N]) -> bf16,
) where
    [u8; N]: Default,
{
    for (half, row) in pair.into_iter().enumerate() {
        let codes: [[u8; N]; TILE_COLS] = padded_chunk(row.codes.as_chunks().0, tile);
        for (index, &two) in codes.as_chunks::<2>().0.iter().enumerate() {
            let [low, high] = two.map(|code| u32::from(to_bf16(code).to_bits()));
            words[place(32, 32, 4 * g + index % 4, index / 4 * 2 + half)] = low | high << 16;
        }
    }
}

/// A row's scales for one tile, as scales.cuh describes them.
#[inline(always)]
fn record(row: &Row, tile: usize) -> [u32; 4] {
    let join = |[low, high]: [f16; 2]| u32::from(low.to_bits()) | u32::from(high.to_bits()) << 16;
    let halves = |values: &[f16], index| join(padded_chunk(values, index));
    let bytes = |values: &[u8], index| u32::from_le_bytes(padded_chunk(values, index));
    let outer =
        || join([&row.scales, &row.minima].map(|values| padded_chunk::<_, 1>(values, tile / 2)[0]));
    // The tile's two halves of 64 columns.
    let left = 2 * tile;
    let right = left + 1;
    match row.format.scaling() {
        Scaling::None | Scaling::PerRow => [0; 4],
        Scaling::Grouped { group: 128, .. } => {
            [join([row.scales[tile], row.minima[tile]]), 0, 0, 0]
        }
        Scaling::Grouped { group: 64, .. } => [halves(&row.scales, tile), 0, 0, 0],
        Scaling::Grouped { .. } => {
            array::from_fn(|word| halves([&row.scales, &row.minima][word / 2], left + word % 2))
        }
        Scaling::Nested { group: 32, minima: true } => {
            [outer(), bytes(&row.sub_scales, tile), bytes(&row.sub_minima, tile), 0]
        }
        Scaling::Nested { minima: true, .. } => {
            let both = |index| bytes(&row.sub_scales, index) | bytes(&row.sub_minima, index) << 4;
            [outer(), both(left), both(right), 0]
        }
        Scaling::Nested { group, minima: false } => {
            let biased = |word| bytes(&row.sub_scales, tile * 32 / group + word) ^ 0x8080_8080;
            [outer(), biased(0), biased(1), 0]
        }
        Scaling::Per128 => [row.wide_scales[tile].to_bits(), 0, 0, 0],
        Scaling::E8m0Per32 => [bytes(&row.sub_scales, tile), 0, 0, 0],
        Scaling::E4m3Per16 => [bytes(&row.sub_scales, left), bytes(&row.sub_scales, right), 0, 0],
    }
}

#[cfg(test)]
mod tests {
    use ninfer_weights::{Format, Matrix};

    #[test]
    fn unsigned_scales_give_the_same_weights() {
        let matrix = Matrix::random(Format::Nvfp4, 1, 64, 0, 1.0);
        let mut row = matrix.blank_row();
        let mut before = [0.0; 64];
        let mut after = [0.0; 64];
        matrix.read(0, &mut row);
        row.sub_scales[2] |= 0x80;
        row.decode(&mut before);
        super::unsign_scales(&mut row);
        row.decode(&mut after);
        assert!(row.sub_scales[2] < 0x80 && before == after);
    }
}
