//! The rearrangement of bits that turns a chunk of the processor's panels into the card's tiles.
//!
//! Both layouts hold a format's bits unchanged or inverted, only in different places. So the map is
//! not written out for each format and instruction set. It is found by packing the same random rows
//! both ways, 64 times over: each bit then has a signature of 64 values, and equal signatures belong
//! together.

use std::array;
use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use half::f16;
use ninfer_program::{HostKernels, PANEL_ROWS};
use ninfer_weights::{Code, Format, Row};

use crate::matmul::{TILE_COLS, TILE_ROWS, TileLayout, pack_row_block};

/// `terms_per_round` of fetch.cu.
const TERMS_PER_ROUND: usize = 8;
/// A word needs at most one term for each of its bits.
const MAX_TERMS: usize = 32;

/// Some bits of a word of tiles: `source.rotate_left(rotation) & mask`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Term {
    /// The source word's place in the kernel's shared memory, times 32, plus the rotation.
    place: u32,
    mask: u32,
}

/// What a word of tiles takes beside its terms.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct WordRule {
    inverted: u32,
    rounds: u32,
}

/// One chunk of one panel, or of a gate's and an up projection's, and the tiles that it becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Unit {
    pub(super) format: Format,
    /// The number of panels. Two are interleaved, eight rows at a time.
    pub(super) sources: usize,
    pub(super) cols: usize,
    pub(super) chunk_bytes: usize,
}

impl Unit {
    pub(super) fn new(kernels: &dyn HostKernels, format: Format, sources: usize) -> Self {
        let shape = kernels.panel_shape(format, 1);
        Self { format, sources, cols: shape.chunk_cols, chunk_bytes: shape.chunk_bytes }
    }

    /// The words of one row block's tiles.
    pub(super) fn row_block_words(&self) -> usize {
        self.cols / TILE_COLS * TileLayout::of(self.format).tile_bytes() / 4
    }

    /// The words of all its tiles.
    pub(super) fn tile_words(&self) -> usize {
        self.sources * PANEL_ROWS / TILE_ROWS * self.row_block_words()
    }

    /// The number of [`Shuffle::terms`].
    pub(super) fn terms(&self) -> usize {
        MAX_TERMS * self.tile_words()
    }

    /// The entries of shared memory that its source words take.
    pub(super) fn places(&self) -> usize {
        place_of(self.sources * self.chunk_bytes / 4)
    }

    /// Random rows, as the panels' words and as the tiles'.
    fn sample(&self, kernels: &dyn HostKernels, rng: &mut fastrand::Rng) -> [Vec<u32>; 2] {
        let rows: Vec<_> = (0..self.sources * PANEL_ROWS).map(|_| self.random_row(rng)).collect();
        let mut panels = vec![0u32; self.sources * self.chunk_bytes / 4];
        let chunks = bytemuck::cast_slice_mut(&mut panels).chunks_mut(self.chunk_bytes);
        for (panel, rows) in chunks.zip(rows.chunks(PANEL_ROWS)) {
            for (index, row) in rows.iter().enumerate() {
                kernels.pack_row(row, self.cols, index, panel);
            }
        }
        let mut tiles = vec![0; self.tile_words()];
        let run = TILE_ROWS / self.sources;
        for (row_block, words) in tiles.chunks_mut(self.row_block_words()).enumerate() {
            let row = |at: usize| rows[at / run * PANEL_ROWS + row_block * run + at % run].clone();
            pack_row_block(&array::from_fn(row), words);
        }
        [panels, tiles]
    }

    /// Every bit that either layout stores is random. The values mean nothing.
    fn random_row(&self, rng: &mut fastrand::Rng) -> Row {
        let mut row = Row::new(self.format, self.cols);
        let (index_bits, sub_scale_bits) = match self.format.code() {
            Code::Vector(codebook) => (codebook.index_bits(), 5),
            _ if self.format == Format::Q2K => (0, 4),
            _ => (0, 8),
        };
        rng.fill(&mut row.codes);
        row.entries.fill_with(|| rng.u16(..1 << index_bits));
        for values in [&mut row.scales, &mut row.minima] {
            values.fill_with(|| f16::from_bits(rng.u16(..)));
        }
        for values in [&mut row.sub_scales, &mut row.sub_minima] {
            values.fill_with(|| rng.u8(..) >> (8 - sub_scale_bits));
        }
        row.wide_scales.fill_with(|| f32::from_bits(rng.u32(..)));
        row
    }
}

/// Where `stage_batch` of fetch.cu puts a source word.
fn place_of(word: usize) -> usize {
    word + word / 16
}

/// The tables of `offload_fetch` for one kind of unit.
pub(super) struct Shuffle {
    pub(super) words: Vec<WordRule>,
    /// The first term of every word, then the second, and so on. Unused ones have an empty mask.
    pub(super) terms: Vec<Term>,
}

impl Shuffle {
    pub(super) fn find(kernels: &dyn HostKernels, unit: Unit) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut panel_bits = vec![0u64; 8 * unit.sources * unit.chunk_bytes];
        let mut tile_bits = vec![0u64; 32 * unit.tile_words()];
        for _ in 0..u64::BITS {
            let [panels, tiles] = unit.sample(kernels, &mut rng);
            add_to_signatures(&mut panel_bits, &panels);
            add_to_signatures(&mut tile_bits, &tiles);
        }
        let by_signature: HashMap<u64, usize> = panel_bits.into_iter().zip(0..).collect();

        let count = unit.tile_words();
        let mut shuffle = Self { words: Vec::new(), terms: vec![Term::zeroed(); unit.terms()] };
        for (word, signatures) in tile_bits.chunks(32).enumerate() {
            let mut inverted = 0;
            let mut terms: Vec<Term> = Vec::new();
            for (bit, &signature) in signatures.iter().enumerate() {
                // A bit that never changes is padding, and has no source.
                if signature == 0 || signature == u64::MAX {
                    inverted |= (signature as u32 & 1) << bit;
                    continue;
                }
                let source = by_signature.get(&signature).unwrap_or_else(|| {
                    inverted |= 1 << bit;
                    by_signature.get(&!signature).expect("the layouts hold the same bits")
                });
                let place = (32 * place_of(source / 32) + (32 + bit - source % 32) % 32) as u32;
                match terms.iter_mut().find(|term| term.place == place) {
                    Some(term) => term.mask |= 1 << bit,
                    None => terms.push(Term { place, mask: 1 << bit }),
                }
            }
            let rounds = terms.len().div_ceil(TERMS_PER_ROUND) as u32;
            shuffle.words.push(WordRule { inverted, rounds });
            for (index, term) in terms.into_iter().enumerate() {
                shuffle.terms[index * count + word] = term;
            }
        }
        shuffle
    }
}

fn add_to_signatures(signatures: &mut [u64], words: &[u32]) {
    for (signatures, word) in signatures.chunks_exact_mut(32).zip(words) {
        for (bit, signature) in signatures.iter_mut().enumerate() {
            *signature = *signature << 1 | u64::from(word >> bit & 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use ninfer_cpu::{Cpu, Isa};

    use super::*;
    use crate::matmul::has_kernels;

    /// What the kernel does with the tables.
    fn apply(shuffle: &Shuffle, unit: Unit, panels: &[u32]) -> Vec<u32> {
        let mut staged = vec![0u32; unit.places()];
        for (word, &value) in panels.iter().enumerate() {
            staged[place_of(word)] = value;
        }
        let word = |(word, rule): (usize, &WordRule)| {
            let terms = shuffle.terms[word..].iter().step_by(shuffle.words.len());
            let terms = terms.take(rule.rounds as usize * TERMS_PER_ROUND);
            terms.fold(rule.inverted, |bits, term| {
                bits ^ staged[term.place as usize / 32].rotate_left(term.place) & term.mask
            })
        };
        shuffle.words.iter().enumerate().map(word).collect()
    }

    #[test]
    fn other_rows_of_every_format_become_the_tiles_that_loading_makes() {
        let is_kept =
            |&format: &Format| has_kernels(format) && TileLayout::of(format).format() == format;
        for isa in Isa::ALL.into_iter().filter(|isa| isa.is_available()) {
            let cpu = Cpu::new(Some(1), Some(isa)).unwrap();
            for format in Format::ALL.into_iter().filter(is_kept) {
                for sources in [1, 2] {
                    let unit = Unit::new(&cpu, format, sources);
                    let shuffle = Shuffle::find(&cpu, unit);
                    let [panels, tiles] = unit.sample(&cpu, &mut fastrand::Rng::with_seed(1));
                    assert!(apply(&shuffle, unit, &panels) == tiles, "{unit:?} on {isa:?}");
                    assert!(16 * unit.places() <= 99 << 10, "{unit:?} fits no GeForce card");
                }
            }
        }
    }
}
