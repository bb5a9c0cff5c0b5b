//! Turns 16 unpacked rows into a row block of tiles, in the order that kernels/cuda/formats/ reads.
//!
//! This bounds the time that a load takes. So a format is looked at once for each row block, and the
//! loops within have constant lengths and work on vectors.

use std::array;

use bytemuck::{Pod, cast_slice};
use half::f16;
use ninfer_weights::{Code, Row, Scaling};

use super::layout::{TILE_COLS, TILE_ROWS, TileLayout};
use super::vector::Vector;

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

/// Overwrites the words of one row block.
pub(crate) fn row_block(rows: &[Row; TILE_ROWS], words: &mut [u32]) {
    let layout = TileLayout::of(rows[0].format);
    if let Some(planes) = layout.codebook_planes() {
        for (index, tile) in words.chunks_exact_mut(layout.tile_bytes() / 4).enumerate() {
            planes.pack(rows, index, tile);
        }
        return;
    }
    let mut block = RowBlock { rows, words, layout };
    block.pack_codes();
    block.pack_scales();
}

/// Chunk `index` of `N` values, with zeros past the end.
#[inline(always)]
fn padded_chunk<T: Pod, const N: usize>(values: &[T], index: usize) -> [T; N] {
    #[cold]
    fn pad<T: Pod, const N: usize>(rest: &[T]) -> [T; N] {
        array::from_fn(|at| rest.get(at).copied().unwrap_or(T::zeroed()))
    }
    match values.as_chunks().0.get(index) {
        Some(&chunk) => chunk,
        None => pad(values.get(index * N..).unwrap_or_default()),
    }
}

/// The tiles of a format that has no codebook. Rows g and g + 8 share lanes, so they are packed together.
struct RowBlock<'a> {
    rows: &'a [Row; TILE_ROWS],
    words: &'a mut [u32],
    layout: TileLayout,
}

/// One tile's codes of two rows.
type PairCodes<'a, T> = [&'a [T; TILE_COLS]; 2];

type FloatCodes = [[u8; 2]; TILE_COLS];

impl RowBlock<'_> {
    fn pack_codes(&mut self) {
        match self.rows[0].format.code() {
            Code::F32 => self.floats(|codes| rounded(&codes.map(f32::from_le_bytes))),
            Code::F16 | Code::Bf16 => self.floats(|codes| *codes),
            Code::Int { bits: 2, .. } => self.one_plane::<2>(0),
            Code::Int { bits: 3, .. } => self.two_planes::<2, 1>(),
            Code::Int { bits: 4, .. } | Code::NonLinear4 | Code::E2m1 => self.one_plane::<4>(0),
            Code::Int { bits: 5, .. } => self.two_planes::<4, 1>(),
            Code::Int { bits: 6, .. } => self.two_planes::<4, 2>(),
            // The card has these with a sign.
            Code::Int { .. } => self.one_plane::<8>(0x80),
            Code::E4m3 => self.one_plane::<8>(0),
            code @ (Code::Sign | Code::Vector(_)) => unreachable!("{code:?} has no plane of codes"),
        }
    }

    /// The bits of `inverted` are inverted in each code.
    fn one_plane<const BITS: usize>(&mut self, inverted: u8) {
        self.for_pairs(|codes, g, words| plane::<BITS>(codes, 0, inverted, g, words));
    }

    fn two_planes<const LOW: usize, const HIGH: usize>(&mut self) {
        self.for_pairs(|codes, g, words| {
            plane::<LOW>(codes, 0, 0, g, words);
            plane::<HIGH>(codes, LOW, 0, g, &mut words[64 * LOW..]);
        });
    }

    fn floats<const N: usize>(&mut self, to_16_bits: impl Fn(&[[u8; N]; TILE_COLS]) -> FloatCodes) {
        self.for_pairs(|[upper, lower], g, words| {
            let pair = [to_16_bits(upper), to_16_bits(lower)];
            let eights = [0, 1].map(|half| pair[half].as_flattened().as_chunks().0);
            deal(32, g, words, |word| Vector::new(eights[word % 2][word / 2]));
        });
    }

    /// Gives `pack` the codes of rows `g` and `g + 8`, `g`, and the words of the tile that they go in.
    #[inline(always)]
    fn for_pairs<T: Pod>(&mut self, pack: impl Fn(PairCodes<T>, usize, &mut [u32])) {
        let rows: [&[T]; TILE_ROWS] = self.rows.each_ref().map(|row| cast_slice(&row.codes));
        let whole_tiles = rows.map(|codes| codes.as_chunks().0);
        for (tile, words) in self.words.chunks_exact_mut(self.layout.tile_bytes() / 4).enumerate() {
            for g in 0..8 {
                let padded: [_; 2];
                let pair = if tile < whole_tiles[g].len() {
                    [&whole_tiles[g][tile], &whole_tiles[g + 8][tile]]
                } else {
                    padded = [padded_chunk(rows[g], tile), padded_chunk(rows[g + 8], tile)];
                    padded.each_ref()
                };
                pack(pair, g, words);
            }
        }
    }

    /// Each row's scales for each tile, as scales.cuh describes them.
    fn pack_scales(&mut self) {
        let join =
            |[low, high]: [f16; 2]| u32::from(low.to_bits()) | u32::from(high.to_bits()) << 16;
        // Word `index` of a plane of scales.
        let halves = |values: &[f16], index| join(padded_chunk(values, index));
        let bytes = |values: &[u8], index| u32::from_le_bytes(padded_chunk(values, index));
        let outer = |row: &Row, tile: usize| {
            join([row.scales[tile / 2], row.minima.get(tile / 2).copied().unwrap_or(f16::ZERO)])
        };
        let biased = |row: &Row, index| bytes(&row.sub_scales, index) ^ 0x8080_8080;
        match self.rows[0].format.scaling() {
            Scaling::None | Scaling::PerRow => {}
            Scaling::Grouped { group: 128, .. } => {
                self.records(|row, tile| [join([row.scales[tile], row.minima[tile]])]);
            }
            Scaling::Grouped { group: 64, .. } => {
                self.records(|row, tile| [halves(&row.scales, tile)]);
            }
            Scaling::Grouped { minima: false, .. } => self.records(|row, tile| {
                [halves(&row.scales, 2 * tile), halves(&row.scales, 2 * tile + 1)]
            }),
            Scaling::Grouped { minima: true, .. } => self.records::<4>(|row, tile| {
                let planes = [&row.scales, &row.minima];
                array::from_fn(|word| halves(planes[word / 2], 2 * tile + word % 2))
            }),
            Scaling::Nested { group: 32, minima: true } => self.records(|row, tile| {
                [outer(row, tile), bytes(&row.sub_scales, tile), bytes(&row.sub_minima, tile)]
            }),
            Scaling::Nested { minima: true, .. } => self.records(|row, tile| {
                let both = |at| bytes(&row.sub_scales, at) | bytes(&row.sub_minima, at) << 4;
                [outer(row, tile), both(2 * tile), both(2 * tile + 1)]
            }),
            Scaling::Nested { group: 32, minima: false } => {
                self.records(|row, tile| [outer(row, tile), biased(row, tile)]);
            }
            Scaling::Nested { minima: false, .. } => self.records(|row, tile| {
                [outer(row, tile), biased(row, 2 * tile), biased(row, 2 * tile + 1)]
            }),
            Scaling::Per128 => self.records(|row, tile| [row.wide_scales[tile].to_bits()]),
            Scaling::E8m0Per32 => self.records(|row, tile| [bytes(&row.sub_scales, tile)]),
            Scaling::E4m3Per16 => self.records(|row, tile| {
                [bytes(&row.sub_scales, 2 * tile), bytes(&row.sub_scales, 2 * tile + 1)]
            }),
        }
    }

    /// `record` gives a row's words for one tile. The four lanes that have the row own them.
    #[inline(always)]
    fn records<const WORDS: usize>(&mut self, record: impl Fn(&Row, usize) -> [u32; WORDS]) {
        assert_eq!(WORDS, self.layout.record_words());
        let tile_words = self.layout.tile_bytes() / 4;
        let code_words = self.layout.code_bytes() / 4;
        for (index, row) in self.rows.iter().enumerate() {
            let (g, half) = (index % 8, index / 8);
            let places: [usize; WORDS] =
                array::from_fn(|word| code_words + place(8, 2 * WORDS, g, 2 * word + half));
            for (tile, words) in self.words.chunks_exact_mut(tile_words).enumerate() {
                let record = record(row, tile);
                for word in 0..WORDS {
                    words[places[word]] = record[word];
                }
            }
        }
    }
}

/// The nearest bf16 values, and of two the even one. `bf16::from_f32` gives the same, through a branch
/// that no processor can predict.
fn rounded(values: &[f32; TILE_COLS]) -> FloatCodes {
    let mut codes = [0; TILE_COLS];
    for (code, value) in codes.iter_mut().zip(values) {
        let bits = value.to_bits();
        let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        *code = (if value.is_nan() { bits | 1 << 22 } else { nearest } >> 16) as u16;
    }
    codes.map(u16::to_le_bytes)
}

/// Where `load_words` of codes.cuh finds one of an owner's `count` words. An owner is a lane for
/// codes, and four lanes for scales.
#[inline(always)]
fn place(owners: usize, count: usize, owner: usize, word: usize) -> usize {
    let piece = if count.is_multiple_of(4) { 4 } else { 2 };
    (word & !(piece - 1)) * owners + owner * piece + (word & (piece - 1))
}

/// Packs `BITS` bits of each code, from bit `first` on, for lanes 4g to 4g + 3.
#[inline(always)]
fn plane<const BITS: usize>(
    codes: PairCodes<u8>,
    first: usize,
    inverted: u8,
    g: usize,
    words: &mut [u32],
) {
    let steps = [codes[0].as_chunks().0, codes[1].as_chunks().0];
    deal(
        2 * BITS,
        g,
        words,
        #[inline(always)]
        |word| {
            // Fields are merged for all 16 columns of a step, before the columns go to their lanes.
            let mut merged = Vector::new([inverted; 16]);
            for field in 0..8 / BITS {
                let quad = word * (8 / BITS) + field;
                let step = Vector::new(steps[quad % 2][quad / 2]);
                merged = merged.xor(step.move_field(BITS, first, field * BITS));
            }
            // Lane t has columns 2t, 2t + 8, 2t + 1 and 2t + 9.
            merged.zip_halves()
        },
    );
}

/// Puts each of the `count` words of lanes 4g to 4g + 3 in its [`place`]. `of_lanes` gives one word of
/// all four lanes.
#[inline(always)]
pub(super) fn deal(count: usize, g: usize, words: &mut [u32], of_lanes: impl Fn(usize) -> Vector) {
    let vectors = words[..32 * count].as_chunks_mut().0;
    let at = |word| place(32, count, 4 * g, word) / 4;
    if count == 2 {
        let [low, high] = of_lanes(0).zip_words(of_lanes(1));
        vectors[at(0)] = low.words();
        vectors[at(0) + 1] = high.words();
    }
    for piece in 0..count / 4 {
        // Two rounds of zips transpose four words of four lanes.
        let word = 4 * piece;
        let even = of_lanes(word).zip_words(of_lanes(word + 2));
        let odd = of_lanes(word + 1).zip_words(of_lanes(word + 3));
        for half in 0..2 {
            let [low, high] = even[half].zip_words(odd[half]);
            vectors[at(word) + 2 * half] = low.words();
            vectors[at(word) + 2 * half + 1] = high.words();
        }
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use ninfer_weights::{Format, Matrix};

    use super::*;
    use crate::matmul::has_kernels;

    /// Rows whose last tile is not full, and their row block, packed over `before`.
    fn packed(format: Format, before: u32) -> ([Row; TILE_ROWS], Vec<u32>) {
        const COLS: usize = 331;
        let matrix = Matrix::random(format, TILE_ROWS, COLS, 1, 1.0);
        let mut rows = array::from_fn(|_| matrix.blank_row());
        for (index, row) in rows.iter_mut().enumerate() {
            matrix.read(index, row);
        }
        let tile_words = TileLayout::of(format).tile_bytes() / 4;
        let mut words = vec![before; COLS.div_ceil(TILE_COLS) * tile_words];
        row_block(&rows, &mut words);
        (rows, words)
    }

    /// One code of a tile, read as codes.cuh describes it.
    fn code_at(tile: &[u32], bits: usize, row: usize, col: usize) -> u32 {
        let lane = row % 8 * 4 + col % 8 / 2;
        if bits == 16 {
            return tile[place(32, 32, lane, col / 8 * 2 + row / 8)] >> (col % 2 * 16) & 0xffff;
        }
        let quad = col / 16 * 2 + row / 8;
        let byte = col % 2 * 2 + col % 16 / 8;
        let field = |plane: &[u32], bits: usize| {
            let word = plane[place(32, 2 * bits, lane, quad * bits / 8)];
            word >> (8 * byte + quad * bits % 8) & ((1 << bits) - 1)
        };
        match 1 << bits.ilog2() {
            low if low == bits => field(tile, bits),
            low => field(tile, low) | field(&tile[64 * low..], bits - low) << low,
        }
    }

    #[test]
    fn every_code_is_where_the_kernels_read_it() {
        let has_planes =
            |&format: &Format| has_kernels(format) && !matches!(format.code(), Code::Vector(_));
        for format in Format::ALL.into_iter().filter(has_planes) {
            let (rows, words) = packed(format, 0);
            let (layout, code) = (TileLayout::of(format), format.code());
            let expected = |bytes: &[u8]| match code {
                Code::F32 => bf16::from_f32(code.level(bytes)).to_bits(),
                Code::F16 | Code::Bf16 => u16::from_le_bytes([bytes[0], bytes[1]]),
                Code::Int { bits: 8, .. } => (bytes[0] ^ 0x80).into(),
                _ => bytes[0].into(),
            };
            for (index, row) in rows.iter().enumerate() {
                let tiles = row.codes.chunks(TILE_COLS * code.unpacked_bytes());
                for (codes, tile) in tiles.zip(words.chunks(layout.tile_bytes() / 4)) {
                    for (col, bytes) in codes.chunks(code.unpacked_bytes()).enumerate() {
                        let found = code_at(tile, layout.format().code().bits(), index, col);
                        assert_eq!(found, u32::from(expected(bytes)), "{format}: {index}, {col}");
                    }
                }
            }
        }
    }

    #[test]
    fn floats_are_rounded_as_the_library_does() {
        let lows = [0, 1, 0x4000, 0x7fff, 0x8000, 0x8001, 0xc000, 0xffff];
        let bits = (0..1 << 16).flat_map(|high| lows.map(|low| high << 16 | low));
        let values: Vec<_> = bits.map(f32::from_bits).collect();
        for values in values.as_chunks().0 {
            assert_eq!(rounded(values), values.map(|value| bf16::from_f32(value).to_le_bytes()));
        }
    }

    #[test]
    fn nothing_stays_of_what_the_words_held() {
        for format in Format::ALL.into_iter().filter(|&format| has_kernels(format)) {
            assert!(packed(format, 0).1 == packed(format, u32::MAX).1, "{format}");
        }
    }

    #[test]
    fn unsigned_scales_give_the_same_weights() {
        let matrix = Matrix::random(Format::Nvfp4, 1, 64, 0, 1.0);
        let mut row = matrix.blank_row();
        let mut before = [0.0; 64];
        let mut after = [0.0; 64];
        matrix.read(0, &mut row);
        row.sub_scales[2] |= 0x80;
        row.decode(&mut before);
        unsign_scales(&mut row);
        row.decode(&mut after);
        assert!(row.sub_scales[2] < 0x80 && before == after);
    }
}
