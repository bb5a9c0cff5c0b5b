//! Where each format's codes and scales lie in a strip.

use ninfer_weights::{Code, Format, Scaling};

use super::STRIP;
use super::codes::Packing;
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
    pub(super) kind: Kind,
    /// Columns, with padding.
    pub(super) cols: usize,
    /// Columns in a whole chunk.
    pub(super) chunk_cols: usize,
    /// Bytes of scales and of codes in a whole chunk.
    whole: [usize; 2],
    /// The same for the last chunk.
    last: [usize; 2],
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
        let cols = cols.next_multiple_of(step);
        let sizes = |cols| {
            let scales = (STRIP * scale_bytes(format, cols)).next_multiple_of(LINE);
            [scales, STRIP * cols * format.code().bits() / 8]
        };
        let (whole, last) = (sizes(chunk_cols), sizes((cols - 1) % chunk_cols + 1));
        Self { format, kind, cols, chunk_cols, whole, last }
    }

    #[inline(always)]
    pub(super) fn chunks(&self) -> usize {
        match self.kind {
            Kind::Integer(_) => self.cols.div_ceil(INTEGER_CHUNK),
            _ => self.cols.div_ceil(FLOAT_CHUNK),
        }
    }

    #[inline(always)]
    pub(super) fn chunk_bytes(&self) -> usize {
        self.whole[0] + self.whole[1]
    }

    pub(super) fn strip_bytes(&self) -> usize {
        (self.chunks() - 1) * self.chunk_bytes() + self.last[0] + self.last[1]
    }

    #[inline(always)]
    fn sizes(&self, chunk: usize) -> [usize; 2] {
        if (chunk + 1) * self.chunk_cols < self.cols { self.whole } else { self.last }
    }

    /// A chunk's scales and codes.
    #[inline(always)]
    pub(super) fn chunk<'a>(&self, strip: &'a [u8], chunk: usize) -> (&'a [u8], &'a [u8]) {
        let [scales, codes] = self.sizes(chunk);
        strip[chunk * self.chunk_bytes()..][..scales + codes].split_at(scales)
    }

    pub(super) fn chunk_mut<'a>(
        &self,
        strip: &'a mut [u8],
        chunk: usize,
    ) -> (&'a mut [u8], &'a mut [u8]) {
        let [scales, codes] = self.sizes(chunk);
        strip[chunk * self.chunk_bytes()..][..scales + codes].split_at_mut(scales)
    }
}

/// Whether a group's sub-scale and sub-minimum share a byte.
pub(super) fn has_nibble_scales(format: Format) -> bool {
    format == Format::Q2K
}

/// Bytes of scales for one row of a chunk. Each field is stored for all 32 rows before the next:
/// first those of the whole chunk, then group after group.
fn scale_bytes(format: Format, cols: usize) -> usize {
    let planes = |minima| 1 + usize::from(minima);
    match format.scaling() {
        Scaling::None => 0,
        Scaling::PerRow | Scaling::Per128 => 4,
        Scaling::E4m3Per16 => 4 + cols / 16,
        Scaling::Grouped { group, minima } => 2 * planes(minima) * cols.div_ceil(group),
        Scaling::Nested { group, minima } => {
            2 * planes(minima) + planes(minima && !has_nibble_scales(format)) * cols / group
        }
    }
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
