//! Where each format's codes and scales lie in a panel.
//!
//! A chunk starts with the scales that cover all of it. Floats follow as they are. Integer codes
//! follow block by block, each after the scales that it is the first to need. Each field of scales
//! is stored for all 32 rows before the next, and everything starts on a cache line.
//! [`ChunkShape`] describes the formats that have a codebook.

use ninfer_program::PanelShape;
use ninfer_weights::{Code, Format, Scaling};

use super::PANEL_ROWS;
use super::codebook::ChunkShape;
use super::codes::CodePacking;
use super::scales::zero_code;
use crate::memory::LINE;

/// Columns that share one scale of an 8-bit input.
pub(super) const BLOCK: usize = 32;
/// Columns in a chunk of integer codes: one outer block of the nested formats.
pub(super) const INTEGER_CHUNK: usize = Scaling::NESTED_BLOCK;
/// Columns in a chunk of floats: one scale of block-scaled FP8.
pub(super) const FLOAT_CHUNK: usize = 128;

/// Whether a format has a layout. These two are widened to two bits, which changes no value.
pub(crate) fn has_kernels(format: Format) -> bool {
    !matches!(format, Format::Q1_0 | Format::Tq1_0)
}

/// The kernel that a format goes to. Floats are stored in pairs of columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CodeKind {
    Integer(CodePacking),
    Codebook,
    F32,
    F16,
    Bf16,
    E4m3,
}

#[derive(Clone, Copy)]
pub(crate) struct PanelLayout {
    pub(super) format: Format,
    pub(super) scaling: Scaling,
    pub(super) kind: CodeKind,
    /// The integer code that stands for zero.
    pub(super) zero: u8,
    /// Columns, with padding.
    pub(super) cols: usize,
    /// Columns in a whole chunk.
    pub(super) chunk_cols: usize,
    pub(super) chunks: usize,
    /// Bytes in a whole chunk.
    pub(super) chunk_bytes: usize,
    /// Cache lines of scales at the start of a chunk.
    pub(super) outer_lines: usize,
    /// Cache lines of scales before each `sharing_blocks` blocks.
    pub(super) inner_lines: usize,
    /// A power of two.
    pub(super) sharing_blocks: usize,
}

impl PanelLayout {
    pub(crate) fn new(format: Format, cols: usize) -> Self {
        let kind = match format.code() {
            Code::F32 => CodeKind::F32,
            Code::F16 => CodeKind::F16,
            Code::Bf16 => CodeKind::Bf16,
            Code::E4m3 => CodeKind::E4m3,
            Code::Vector(_) => CodeKind::Codebook,
            _ => CodeKind::Integer(CodePacking::of(format)),
        };
        let (step, chunk_cols) = match kind {
            CodeKind::Integer(_) | CodeKind::Codebook => (BLOCK, INTEGER_CHUNK),
            _ => (2, FLOAT_CHUNK),
        };
        let outer_lines = match format.scaling() {
            Scaling::None | Scaling::Grouped { .. } | Scaling::E8m0Per32 => 0,
            Scaling::Nested { minima, .. } => 1 + usize::from(minima),
            Scaling::PerRow | Scaling::Per128 | Scaling::E4m3Per16 => 2,
        };
        let inner_lines = match format.scaling() {
            Scaling::None | Scaling::PerRow | Scaling::Per128 => 0,
            Scaling::Grouped { minima, .. } => 1 + usize::from(minima),
            Scaling::Nested { .. } | Scaling::E4m3Per16 | Scaling::E8m0Per32 => 1,
        };
        let sharing_blocks = match format.scaling() {
            Scaling::Grouped { group, .. } => group / BLOCK,
            Scaling::Nested { group, minima: false } => 2 * group / BLOCK,
            Scaling::E8m0Per32 => 2,
            _ => 1,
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
        if self.kind == CodeKind::Codebook {
            return ChunkShape::of(self.format).lines() * LINE;
        }
        let scales =
            self.outer_lines + self.inner_lines * cols.div_ceil(self.sharing_blocks * BLOCK);
        scales * LINE + PANEL_ROWS * cols * self.format.code().bits() / 8
    }

    pub(super) fn panel_bytes(&self) -> usize {
        let whole = self.chunks - 1;
        whole * self.chunk_bytes + self.bytes(self.cols - whole * self.chunk_cols)
    }

    pub(crate) fn shape(&self) -> PanelShape {
        PanelShape {
            chunk_cols: self.chunk_cols,
            chunk_bytes: self.chunk_bytes,
            bytes: self.panel_bytes(),
        }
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
    fn no_format_grows_by_more_than_a_few_percent() {
        for format in Format::ALL.into_iter().filter(|&format| has_kernels(format)) {
            let packed = PanelLayout::new(format, 2048).panel_bytes();
            let file = format.row_bytes(2048);
            let percent = if matches!(format.code(), Code::Vector(_)) { 108 } else { 104 };
            assert!(
                100 * packed <= percent * PANEL_ROWS * file,
                "{format}: {packed} for {}",
                PANEL_ROWS * file
            );
        }
    }
}
