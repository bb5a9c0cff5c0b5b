//! Where a chunk keeps its indices, signs and scales.

use bytemuck::{cast_mut, cast_slice_mut};
use half::f16;
use ninfer_weights::{Code, Codebook, Format, Row, Scaling};

use crate::matmul::PANEL_ROWS;
use crate::matmul::codes::{BYTES, QUADS};
use crate::matmul::layout::{BLOCK, INTEGER_CHUNK, PanelLayout};
use crate::memory::LINE;
use crate::simd::{LANES, Words};

/// Blocks in a whole chunk.
pub(super) const BLOCKS: usize = INTEGER_CHUNK / BLOCK;

/// The layout of a chunk. A cache line with the rows' scales comes first. Each half of the panel's
/// rows then has lines of its own:
///
/// - the sub-scales, eight to a row's word. A nibble `n` stands for `2n + 1`;
/// - a plane with what each index has beyond 8 bits;
/// - for each block, a plane of signs, and then the indices' low bytes, four entries to a line.
#[derive(Clone, Copy)]
pub(in crate::matmul) struct ChunkShape {
    pub(super) codebook: Codebook,
    /// Sub-scales in a block: 1 or 2.
    pub(super) groups: usize,
    /// Quads in an entry: 1 or 2.
    pub(super) entry_quads: usize,
    /// An index's bits beyond 8: 0, 1, 2 or 4.
    pub(super) high_bits: usize,
    /// A half's lines of signs in a block: 0 or 1.
    pub(super) sign_lines: usize,
    /// Its lines of low bytes in a block: 1 or 2.
    pub(super) low_lines: usize,
}

impl ChunkShape {
    pub(in crate::matmul) const fn of(format: Format) -> Self {
        let (Code::Vector(codebook), Scaling::Nested { group, .. }) =
            (format.code(), format.scaling())
        else {
            panic!("the format has no codebook")
        };
        Self {
            codebook,
            groups: BLOCK / group,
            entry_quads: codebook.width() / 4,
            high_bits: codebook.index_bits() - 8,
            sign_lines: codebook.has_signs() as usize,
            low_lines: BLOCK / codebook.width() / 4,
        }
    }

    /// Cache lines in a chunk. One with fewer blocks takes as many, so that all are laid out alike.
    pub(in crate::matmul) const fn lines(self) -> usize {
        1 + 2 * self.half_lines(BLOCKS)
    }

    /// Those of one half with so many blocks, which is also where its next block would start.
    #[inline(always)]
    pub(super) const fn half_lines(self, blocks: usize) -> usize {
        self.groups + self.low_lines * self.high_bits + blocks * (self.sign_lines + self.low_lines)
    }

    /// Which of a half's lines has a block's sub-scale, and from which bit of each word.
    #[inline(always)]
    pub(super) const fn sub_scale(self, block: usize, group: usize) -> (usize, u32) {
        let number = block * self.groups + group;
        (number / 8, (number % 8 * 4) as u32)
    }

    /// Which has the high bits for one of a block's lines of low bytes, and from which bit of each
    /// byte.
    #[inline(always)]
    pub(super) const fn high(self, block: usize, low_line: usize) -> (usize, u32) {
        let bit = (block * self.low_lines + low_line) * self.high_bits;
        (self.groups + bit / 8, (bit % 8) as u32)
    }

    /// The byte of a line that belongs to one of its four entries of a row. Indices are used by entry
    /// and then by row. Those with high bits are widened first: the even bytes, and then the odd.
    const fn index_byte(self, entry: usize, row: usize) -> usize {
        match self.high_bits {
            0 => entry * LANES + row,
            _ => 2 * (entry % 2 * LANES + row) + entry / 2,
        }
    }
}

/// Stores `row` as row `index` of a panel that started out as zeros.
pub(in crate::matmul) fn pack_row(layout: &PanelLayout, row: &Row, index: usize, panel: &mut [u8]) {
    let shape = ChunkShape::of(layout.format);
    let entries: &[[u16; 4]] = row.entries.as_chunks().0;
    let levels: &[[u8; 4]] = row.codes.as_chunks().0;
    let (half, lane) = (index / LANES, index % LANES);
    let places = [0, 1, 2, 3].map(|entry| shape.index_byte(entry, lane) % LINE);
    for (chunk, to) in panel.chunks_mut(layout.chunk_bytes).enumerate() {
        let blocks = layout.blocks(chunk);
        let lines = cast_slice_mut::<_, Words>(to);
        cast_mut::<_, [f16; PANEL_ROWS]>(&mut lines[0])[index] = row.scales[chunk];
        let lines = &mut lines[1 + half * shape.half_lines(BLOCKS)..];
        for block in 0..blocks {
            let in_row = chunk * BLOCKS + block;
            for group in 0..shape.groups {
                let (line, shift) = shape.sub_scale(block, group);
                let nibble = row.sub_scales[in_row * shape.groups + group] / 2;
                lines[line][lane] |= u32::from(nibble) << shift;
            }
            let start = shape.half_lines(block);
            if shape.sign_lines > 0 {
                lines[start][lane] =
                    sign_plane(&levels[in_row * QUADS..][..QUADS], shape.entry_quads);
            }
            let bytes = cast_slice_mut::<_, [u8; LINE]>(lines);
            for low_line in 0..shape.low_lines {
                let (high_line, shift) = shape.high(block, low_line);
                for (entry, place) in
                    entries[in_row * shape.low_lines + low_line].iter().zip(places)
                {
                    let [low, high] = entry.to_le_bytes();
                    bytes[start + shape.sign_lines + low_line][place] = low;
                    if shape.high_bits > 0 {
                        bytes[high_line][place] |= high << shift;
                    }
                }
            }
        }
    }
}

/// The signs of entry `e` are bit `e` of each byte, and those of its second quad bit `e + 4`, so
/// that one shift lines them all up with the entry's nibbles.
fn sign_plane(quads: &[[u8; 4]], entry_quads: usize) -> u32 {
    quads.iter().enumerate().fold(0, |plane, (quad, &levels)| {
        let bit = if entry_quads == 2 { quad / 2 + quad % 2 * 4 } else { quad };
        plane | (u32::from_le_bytes(levels) >> 7 & BYTES) << bit
    })
}
