//! Where each format's codes and scales lie in a strip.
//!
//! A chunk starts with the scales that cover all of it. Floats follow as they are. Integer codes
//! follow block by block, each after the scales that it is the first to need. Each field of scales
//! is stored for all 32 rows before the next, and everything starts on a cache line.

use ninfer_weights::{Code, Format, Scaling};

use super::STRIP;
use super::codes::Packing;
use super::scales::zero_code;
use crate::memory::LINE;

/// Columns that share one scale of an 8-bit input.
pub(super) const BLOCK: usize = 32;
/// Columns in a chunk of integer codes: one outer block of the nested formats.
pub(super) const INTEGER_CHUNK: usize = Scaling::NESTED_BLOCK;
/// Columns in a chunk of floats: one scale of block-scaled FP8.
pub(super) const FLOAT_CHUNK: usize = 128;

/// The kernel that a format goes to. Floats are stored in pairs of columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Integer(Packing),
    F32,
    F16,
    Bf16,
    E4m3,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) format: Format,
    pub(super) scaling: Scaling,
    pub(super) kind: Kind,
    /// The integer code that stands for zero.
    pub(super) zero: u8,
    /// Columns, with padding.
    pub(super) cols: usize,
    /// Columns in a whole chunk.
    pub(super) chunk_cols: usize,
    pub(super) chunks: usize,
    /// Bytes in a whole chunk.
    pub(super) chunk_bytes: usize,
    /// Lines of scales at the start of a chunk.
    pub(super) outer_lines: usize,
    /// Lines of scales before each `sharing_blocks` blocks.
    pub(super) inner_lines: usize,
    /// 1 or 2.
    pub(super) sharing_blocks: usize,
}

impl Layout {
    pub(super) fn new(format: Format, cols: usize) -> Self {
        let kind = match format.code() {
            Code::F32 => Kind::F32,
            Code::F16 => Kind::F16,
            Code::Bf16 => Kind::Bf16,
            Code::E4m3 => Kind::E4m3,
            code => Kind::Integer(Packing::of(code)),
        };
        let (step, chunk_cols) = match kind {
            Kind::Integer(_) => (BLOCK, INTEGER_CHUNK),
            _ => (2, FLOAT_CHUNK),
        };
        let (outer_lines, inner_lines, sharing_blocks) = match format.scaling() {
            Scaling::None => (0, 0, 1),
            Scaling::PerRow | Scaling::Per128 => (2, 0, 1),
            Scaling::E4m3Per16 => (2, 1, 1),
            Scaling::Grouped { group, minima } => (0, 1 + usize::from(minima), group / BLOCK),
            Scaling::Nested { minima: true, .. } => (2, 1, 1),
            Scaling::Nested { group, minima: false } => (1, 1, 2 * group / BLOCK),
        };
        let layout = Self {
            format,
            scaling: format.scaling(),
            kind,
            zero: zero_code(format.code()),
            cols: cols.next_multiple_of(step),
            chunk_cols,
            chunks: cols.div_ceil(chunk_cols),
            chunk_bytes: 0,
            outer_lines,
            inner_lines,
            sharing_blocks,
        };
        Self { chunk_bytes: layout.bytes(chunk_cols), ..layout }
    }

    /// Bytes in a chunk of `cols` columns.
    fn bytes(&self, cols: usize) -> usize {
        let scales =
            self.outer_lines + self.inner_lines * cols.div_ceil(self.sharing_blocks * BLOCK);
        scales * LINE + STRIP * cols * self.format.code().bits() / 8
    }

    pub(super) fn strip_bytes(&self) -> usize {
        let whole = self.chunks - 1;
        whole * self.chunk_bytes + self.bytes(self.cols - whole * self.chunk_cols)
    }

    /// The number of blocks in a chunk of integer codes.
    #[inline(always)]
    pub(super) fn blocks(&self, chunk: usize) -> usize {
        (self.cols - chunk * INTEGER_CHUNK).min(INTEGER_CHUNK) / BLOCK
    }
}

/// Whether a group's sub-scale and sub-minimum share a byte.
pub(super) fn has_nibble_scales(format: Format) -> bool {
    format == Format::Q2K
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_format_grows_by_more_than_four_percent() {
        for format in Format::ALL {
            let (packed, file) = (Layout::new(format, 2048).strip_bytes(), format.row_bytes(2048));
            assert!(100 * packed <= 104 * STRIP * file, "{format}: {packed} for {}", STRIP * file);
        }
    }
}
