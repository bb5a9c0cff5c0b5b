//! Repacks matrices into row blocks. No code or scale changes.
//!
//! A matrix is a list of row blocks, each of two panels of 8 rows. A panel holds its codes, chunk after
//! chunk, and then each plane of scales. Everything in it is interleaved by row, so that work-items
//! with a row each read neighbouring addresses.
//!
//! In a chunk, a row has `bits` words: first `bits / 4` quads, then `bits % 4` single words.
//!
//! - Codes of 8 bits or more fill the quads in order.
//! - Of narrower codes, the quad has the low four bits. Byte `j` of its word `i` has those of column
//!   `8 i + j` in its low nibble, and of the column four further in its high one. Each single word has
//!   one more bit of every code: that of column `8 i + 4 h + j` is bit `4 h + i` of byte `j`.
//! - For a codebook, single words have the low byte of each entry's number. Any signs follow in one
//!   more, where bit `i` of byte `j` negates column `4 i + j`. The numbers' other bits are a plane. Each
//!   allocation ends with the codebook itself.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice};
use ninfer_weights::{Code, Codebook, Format, Interleaving, Matrix, MatrixId, Row, Scaling};

/// Columns that are decoded together.
pub const CHUNK: usize = 32;
/// Rows whose codes and scales are stored word by word in turns.
pub const PANEL_ROWS: usize = 8;
/// A row block is two panels, and a work-item multiplies one row of each.
pub(crate) const BLOCK_ROWS: usize = 2 * PANEL_ROWS;

/// Whether a format has a packed form.
pub fn can_pack(format: Format) -> bool {
    // TQ1_0 would grow to the size of TQ2_0 without a word in the log.
    format != Format::Tq1_0
}

/// A format as the kernels' `Format` has it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct KernelFormat {
    code: u32,
    /// The words that a row has in each chunk.
    pub bits: u32,
    zero: u32,
    scaling: u32,
    /// A group has `1 << group_shift` columns.
    pub group_shift: u32,
    has_minima: u32,
}

impl KernelFormat {
    /// Describes `format`.
    pub fn new(format: Format) -> Self {
        let (code, zero) = match format.code() {
            Code::F32 => (0, 0),
            Code::F16 => (1, 0),
            Code::Bf16 => (2, 0),
            Code::Int { zero, .. } => (3, zero.into()),
            Code::NonLinear4 => (4, 0),
            Code::E2m1 => (5, 0),
            Code::E4m3 => (6, 0),
            Code::Sign => (7, 0),
            Code::Vector(_) => (8, 0),
        };
        let (scaling, group, minima) = match format.scaling() {
            Scaling::None => (0, CHUNK, false),
            Scaling::Grouped { group, minima } => (1, group, minima),
            Scaling::Nested { group, minima } => (2, group, minima),
            Scaling::PerRow => (3, CHUNK, false),
            Scaling::Per128 => (4, 128, false),
            Scaling::E4m3Per16 => (5, 16, false),
            Scaling::E8m0Per32 => (6, 32, false),
        };
        let bits = match format.code() {
            Code::Vector(codebook) => {
                CHUNK / codebook.width() / 4 + usize::from(codebook.has_signs())
            }
            code => code.bits(),
        } as u32;
        Self { code, bits, zero, scaling, group_shift: group.ilog2(), has_minima: minima.into() }
    }
}

/// The kernels' `Shard`: the row blocks of a matrix that one allocation holds.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Shard {
    format: KernelFormat,
    chunks: u32,
    panel_bytes: u32,
    /// Where each of [`planes`] begins in a panel.
    planes: [u32; 6],
    first_row_block: u32,
    row_blocks: u32,
}

impl Shard {
    /// Of each row.
    pub(crate) fn chunks(&self) -> usize {
        self.chunks as usize
    }

    pub(crate) fn row_blocks(&self) -> Range<usize> {
        self.first_row_block as usize..(self.first_row_block + self.row_blocks) as usize
    }
}

/// Each plane of a row, with the size of its elements. The last is from [`entry_bits`].
fn planes<'a>(row: &'a Row, entry_bits: &'a [u8]) -> [(&'a [u8], usize); 6] {
    [
        (cast_slice(&row.scales), 2),
        (cast_slice(&row.minima), 2),
        (&row.sub_scales, 1),
        (&row.sub_minima, 1),
        (cast_slice(&row.wide_scales), 4),
        (entry_bits, 1),
    ]
}

/// The bytes that a chunk of a row has in the plane of its codebook entries' high bits. The entries
/// have equal shares of them.
pub fn entry_bytes(codebook: Codebook) -> usize {
    (CHUNK / codebook.width() * (codebook.index_bits() - 8)).div_ceil(8)
}

/// All but the low byte of the numbers of a row's codebook entries, lowest bit first.
fn entry_bits(row: &Row) -> Vec<u8> {
    let Code::Vector(codebook) = row.format.code() else { return Vec::new() };
    let Some(each) = (CHUNK / codebook.width()).checked_div(entry_bytes(codebook)) else {
        return Vec::new();
    };
    let bits = 8 / each;
    let byte = |entries: &[u16]| entries.iter().rfold(0, |all, entry| all << bits | entry >> 8);
    row.entries.chunks(each).map(|entries| byte(entries) as u8).collect()
}

/// Equal for packings with the same bytes.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct PackingKey {
    sources: Vec<MatrixId>,
    parts: usize,
    experts: usize,
}

/// Matrices of one format and width, and how their rows fill row blocks.
pub(crate) struct WeightPacking {
    pub(crate) sources: Vec<Matrix>,
    /// The sources' rows as they are packed. Each expert begins a row block.
    rows: Matrix,
    order: Interleaving,
    experts: usize,
    /// That of the whole matrix.
    layout: Shard,
}

impl WeightPacking {
    /// The rows of `sources`, one after another.
    pub(crate) fn stacked(sources: &[Matrix], experts: usize) -> Self {
        let stack = Matrix::stack(sources).expect("the caller has grouped them by format");
        Self::new(sources, &[stack], experts)
    }

    /// Each row block has a panel of the gate, and then one of the up projection.
    pub(crate) fn gated(gate_and_up: &[Matrix], experts: usize) -> Self {
        Self::new(gate_and_up, gate_and_up, experts)
    }

    /// Each of `parts` has an equal share of every row block.
    fn new(sources: &[Matrix], parts: &[Matrix], experts: usize) -> Self {
        let run = BLOCK_ROWS / parts.len();
        let expert_rows = parts[0].rows() / experts;
        let padded_rows = expert_rows.next_multiple_of(run);
        let order = Interleaving { parts: parts.len(), run, expert_rows, padded_rows };
        let rows = Matrix::interleave(parts, order);

        let format = rows.format();
        let chunks = rows.cols().div_ceil(CHUNK);
        let kernel_format = KernelFormat::new(format);
        let mut panel_bytes = chunks * kernel_format.bits as usize * 4 * PANEL_ROWS;
        let mut starts = [0; 6];
        let blank = Row::new(format, chunks * CHUNK);
        for (start, (plane, _)) in starts.iter_mut().zip(planes(&blank, &entry_bits(&blank))) {
            *start = panel_bytes as u32;
            panel_bytes += plane.len() * PANEL_ROWS;
        }
        let layout = Shard {
            format: kernel_format,
            chunks: chunks as u32,
            panel_bytes: panel_bytes.next_multiple_of(64) as u32,
            planes: starts,
            first_row_block: 0,
            row_blocks: 0,
        };
        Self { sources: sources.to_vec(), rows, order, experts, layout }
    }

    pub(crate) fn key(&self) -> PackingKey {
        let sources = self.sources.iter().map(Matrix::id).collect();
        PackingKey { sources, parts: self.order.parts, experts: self.experts }
    }

    pub(crate) fn format(&self) -> Format {
        self.rows.format()
    }

    /// The levels that follow each shard's row blocks: none, unless the format has a codebook.
    pub(crate) fn codebook(&self) -> &'static [u8] {
        match self.format().code() {
            Code::Vector(codebook) => cast_slice(codebook.levels()),
            _ => &[],
        }
    }

    /// Of each row.
    pub(crate) fn chunks(&self) -> usize {
        self.layout.chunks()
    }

    /// The outputs of one expert.
    pub(crate) fn outputs(&self) -> usize {
        self.order.expert_rows
    }

    pub(crate) fn row_blocks(&self) -> usize {
        self.rows.rows() / BLOCK_ROWS
    }

    pub(crate) fn expert_row_blocks(&self) -> usize {
        self.row_blocks() / self.experts
    }

    pub(crate) fn row_block_bytes(&self) -> usize {
        2 * self.layout.panel_bytes as usize
    }

    pub(crate) fn shard(&self, row_blocks: &Range<usize>) -> Shard {
        Shard {
            first_row_block: row_blocks.start as u32,
            row_blocks: row_blocks.len() as u32,
            ..self.layout
        }
    }

    /// The bytes of some row blocks. Their rows of the files are then given back.
    pub(crate) fn pack(&self, row_blocks: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; row_blocks.len() * self.row_block_bytes()];
        let mut row = self.rows.blank_row();
        let rows = row_blocks.start * BLOCK_ROWS..row_blocks.end * BLOCK_ROWS;
        for (place, index) in rows.clone().enumerate() {
            // Padding repeats the row before it. No output comes of it, so it is left as zeros.
            if place > 0 && self.order.source(index) == self.order.source(index - 1) {
                continue;
            }
            self.rows.read(index, &mut row);
            let panel = &mut bytes[place / PANEL_ROWS * self.layout.panel_bytes as usize..];
            self.put(&row, place % PANEL_ROWS, panel);
        }
        self.rows.release_rows(rows);
        bytes
    }

    /// Stores `row` as row `lane` of a panel.
    fn put(&self, row: &Row, lane: usize, panel: &mut [u8]) {
        let bits = self.layout.format.bits as usize;
        let chunks =
            panel.chunks_exact_mut(bits * 4 * PANEL_ROWS).take(self.layout.chunks as usize);
        let code = row.format.code();
        let codes = row.codes.chunks(CHUNK * code.unpacked_bytes());
        for (index, (chunk, codes)) in chunks.zip(codes).enumerate() {
            if let Code::Vector(codebook) = code {
                let count = CHUNK / codebook.width();
                let signed = codebook.has_signs().then_some(codes);
                put_entries(&row.entries[index * count..][..count], signed, lane, chunk);
            } else if bits >= 8 {
                for (index, quad) in codes.chunks(16).enumerate() {
                    chunk[16 * (index * PANEL_ROWS + lane)..][..quad.len()].copy_from_slice(quad);
                }
            } else {
                put_narrow(codes, bits, lane, chunk);
            }
        }
        for ((plane, size), start) in
            planes(row, &entry_bits(row)).into_iter().zip(self.layout.planes)
        {
            let panel = &mut panel[start as usize..];
            match size {
                1 => interleave::<1>(plane, lane, panel),
                2 => interleave::<2>(plane, lane, panel),
                _ => interleave::<4>(plane, lane, panel),
            }
        }
    }
}

fn interleave<const SIZE: usize>(plane: &[u8], lane: usize, panel: &mut [u8]) {
    let places = panel.as_chunks_mut::<SIZE>().0.chunks_exact_mut(PANEL_ROWS);
    for (places, element) in places.zip(plane.as_chunks().0) {
        places[lane] = *element;
    }
}

/// The lowest bit of each byte.
const ONES: u32 = 0x0101_0101;

/// A chunk's codes, four to a word. A short one is padded with zeros.
fn code_words(codes: &[u8]) -> [u32; 8] {
    let whole = <[u8; CHUNK]>::try_from(codes)
        .unwrap_or_else(|_| std::array::from_fn(|col| codes.get(col).copied().unwrap_or(0)));
    bytemuck::cast(whole)
}

/// Stores one chunk of codes that have fewer than 8 bits.
fn put_narrow(codes: &[u8], bits: usize, lane: usize, chunk: &mut [u8]) {
    let fours = code_words(codes);
    let words = chunk.as_chunks_mut::<4>().0;
    let low_bits = bits & 4;
    if low_bits > 0 {
        let nibbles = |four: usize| fours[four] & (15 * ONES);
        for (index, word) in words[4 * lane..][..4].iter_mut().enumerate() {
            *word = (nibbles(2 * index) | nibbles(2 * index + 1) << 4).to_le_bytes();
        }
    }
    for bit in low_bits..bits {
        let placed = |four: usize| (fours[four] >> bit & ONES) << (four % 2 * 4 + four / 2);
        words[bit * PANEL_ROWS + lane] = (0..8).map(placed).sum::<u32>().to_le_bytes();
    }
}

/// Stores one chunk of codebook entries, with the signs of `signed` codes.
fn put_entries(entries: &[u16], signed: Option<&[u8]>, lane: usize, chunk: &mut [u8]) {
    let low_bytes = entries.as_chunks::<4>().0.iter().map(|four| four.map(|entry| entry as u8));
    let signs = signed.map(|codes| {
        let fours = code_words(codes);
        (0..8).map(|four| (fours[four] >> 7 & ONES) << four).sum::<u32>().to_le_bytes()
    });
    let places = chunk.as_chunks_mut::<4>().0[lane..].iter_mut().step_by(PANEL_ROWS);
    for (place, word) in places.zip(low_bytes.chain(signs)) {
        *place = word;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gated_row_block_is_a_panel_of_the_gate_and_one_of_the_up_projection() {
        // Two experts of 5 rows, so that each panel has padding.
        let halves = [0, 1].map(|seed| Matrix::random(Format::Q4, 10, 64, seed, 1.0));
        let gated = WeightPacking::gated(&halves, 2);
        let panel_bytes = gated.row_block_bytes() / 2;
        let mut expected = Vec::new();
        for expert_rows in [0..5, 5..10] {
            for half in &halves {
                let alone =
                    WeightPacking::stacked(&[half.slice(expert_rows.clone())], 1).pack(0..1);
                assert!(alone[panel_bytes..].iter().all(|&byte| byte == 0));
                expected.extend_from_slice(&alone[..panel_bytes]);
            }
        }
        assert_eq!(gated.pack(0..gated.row_blocks()), expected);
    }

    #[test]
    fn packed_weights_are_hardly_larger_than_the_file() {
        for format in Format::ALL.into_iter().filter(|&format| can_pack(format)) {
            let matrix = Matrix::random(format, 64, 2048, 0, 1.0);
            let packing = WeightPacking::stacked(std::slice::from_ref(&matrix), 1);
            let growth =
                (packing.row_blocks() * packing.row_block_bytes()) as f64 / matrix.bytes() as f64;
            // Sub-scales take a byte each here, and every sign a bit.
            let bound = match format.code() {
                Code::Vector(_) => 1.22,
                _ if format == Format::Q2K => 1.2,
                _ => 1.04,
            };
            assert!(growth <= bound, "{format}: {growth}");
        }
    }
}
