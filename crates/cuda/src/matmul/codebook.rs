//! The tables and tiles of the formats that have a codebook, as kernels/cuda/formats/codebook.cuh
//! describes them.

use bytemuck::cast_slice_mut;
use half::f16;
use ninfer_weights::{Codebook, Row, Scaling};

use super::layout::{TILE_COLS, TILE_ROWS};
use super::repack::deal;
use super::vector::Vector;

/// IQ1's levels, in the order in which the kernels number them.
const IQ1_LEVELS: [i8; 6] = [-9, -7, -1, 1, 7, 9];
/// The runs of four columns that a lane owns in a tile.
const RUNS: usize = 16;
const SIGN_BYTES: usize = TILE_ROWS * TILE_COLS / 8;

/// The table that the kernels look entries up in.
pub(super) fn table(codebook: Codebook) -> Vec<u8> {
    if codebook.has_signs() {
        let eighths = (8.0 * codebook.unit()) as u8;
        return codebook.levels().iter().map(|&level| level as u8 * eighths).collect();
    }
    let number = |level| IQ1_LEVELS.partition_point(|&lower| lower < level) as u8;
    let pairs = codebook.levels().as_chunks().0.iter();
    pairs.map(|&[first, second]| number(first) | number(second) << 4).collect()
}

/// The sizes of a tile's planes, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Planes {
    codebook: Codebook,
    low: usize,
    high: usize,
    signs: usize,
    /// The groups in each row.
    groups: usize,
}

impl Planes {
    pub(super) fn new(codebook: Codebook, scaling: Scaling) -> Self {
        let Scaling::Nested { group, .. } = scaling else {
            unreachable!("a codebook's scales are nested")
        };
        let low = TILE_ROWS * TILE_COLS / codebook.width();
        Self {
            codebook,
            low,
            high: low * (codebook.index_bits() - 8) / 8,
            signs: if codebook.has_signs() { SIGN_BYTES } else { 0 },
            groups: TILE_COLS / group,
        }
    }

    pub(super) fn tile_bytes(self) -> usize {
        self.low + self.high + self.signs + TILE_ROWS * (size_of::<f16>() + self.groups / 2)
    }

    /// Overwrites a tile. Rows of these formats have only whole tiles.
    pub(super) fn pack(self, rows: &[Row; TILE_ROWS], tile: usize, words: &mut [u32]) {
        let (low, rest) = words.split_at_mut(self.low / 4);
        let (high, rest) = rest.split_at_mut(self.high / 4);
        let (signs, rest) = rest.split_at_mut(self.signs / 4);
        let (scales, steps) = rest.split_at_mut(TILE_ROWS / 2);
        let steps: &mut [u8] = cast_slice_mut(steps);
        high.fill(0);
        for g in 0..8 {
            let pair = [&rows[g], &rows[g + 8]];
            match self.codebook.width() {
                4 => self.pack_entries::<4, 32>(pair, tile, g, low, high),
                _ => self.pack_entries::<2, 16>(pair, tile, g, low, high),
            }
            if self.codebook.has_signs() {
                pack_signs(pair, tile, g, signs);
            }
            let scale = |half: usize| u32::from(pair[half].scales[tile / 2].to_bits());
            scales[g] = scale(0) | scale(1) << 16;
            let row_bytes = self.groups / 2;
            for (half, row) in pair.into_iter().enumerate() {
                let pairs = row.sub_scales[tile * self.groups..].as_chunks().0;
                for (byte, [even, odd]) in
                    steps[(2 * g + half) * row_bytes..][..row_bytes].iter_mut().zip(pairs)
                {
                    *byte = even >> 1 | odd >> 1 << 4;
                }
            }
        }
    }

    /// Of rows `g` and `g + 8`. A row has `OWNERS` entries in each step, and each goes to another owner.
    #[inline(always)]
    fn pack_entries<const OWNERS: usize, const COUNT: usize>(
        self,
        pair: [&Row; 2],
        tile: usize,
        g: usize,
        low: &mut [u32],
        high: &mut [u32],
    ) {
        let high_bits = self.codebook.index_bits() - 8;
        let entries: [&[u16; COUNT]; 2] =
            [&pair[0].entries.as_chunks().0[tile], &pair[1].entries.as_chunks().0[tile]];
        for within in 0..OWNERS {
            let owner = g * OWNERS + within;
            let (mut bottoms, mut tops) = ([0; RUNS], [0; RUNS]);
            for run in 0..RUNS {
                let entry = entries[run % 2][run / 2 * OWNERS + within];
                [bottoms[run], tops[run]] = entry.to_le_bytes();
            }
            low.as_chunks_mut().0[owner] = Vector::new(bottoms).words();
            if high_bits > 0 {
                for (word, &tops) in Vector::new(tops).words().iter().enumerate() {
                    let bit = (owner * 4 + word) * high_bits;
                    high[bit / 8] |= tops << (bit % 8);
                }
            }
        }
    }
}

/// The signs of rows `g` and `g + 8`, in the words of lanes 4g to 4g + 3.
#[inline(always)]
fn pack_signs(pair: [&Row; 2], tile: usize, g: usize, words: &mut [u32]) {
    let steps = |half: usize| pair[half].codes.as_chunks::<TILE_COLS>().0[tile].as_chunks().0;
    let steps = [steps(0), steps(1)];
    deal(
        2,
        g,
        words,
        #[inline(always)]
        |word| {
            let mut signs = Vector::new([0; 16]);
            for bit in 0..8 {
                let run = 8 * word + bit;
                signs = signs.xor(Vector::new(steps[run % 2][run / 2]).move_field(1, 7, 7 - bit));
            }
            signs
        },
    );
}
