//! Row-major single-precision activations.

use std::ops::Range;

use crate::memory::SharedSlice;
use crate::simd::LANES;

/// Values from one row to the next. Rows start on a cache line, and an odd number of lines apart so
/// that a column does not crowd into a few cache sets.
pub(crate) fn stride(width: usize) -> usize {
    (width.div_ceil(LANES) | 1) * LANES
}

/// The rows in one task of an op that does little with each value. A smaller task would take less
/// time than handing it to another thread.
pub(crate) fn task_rows(width: usize) -> usize {
    (16_usize << 10).div_ceil(width)
}

/// Rows to read.
#[derive(Clone, Copy)]
pub(crate) struct InputRows<'a> {
    values: &'a [f32],
    stride: usize,
    pub(crate) rows: usize,
    pub(crate) width: usize,
}

impl<'a> InputRows<'a> {
    pub(crate) fn new(values: &'a [f32], rows: usize, width: usize) -> Self {
        Self { values, stride: stride(width), rows, width }
    }

    /// Rows that fill `values`, whatever their padding.
    pub(crate) fn filling(values: &'a [f32], rows: usize, width: usize) -> Self {
        Self { values, stride: values.len() / rows, rows, width }
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.width]
    }

    #[inline(always)]
    pub(crate) fn row_bytes(&self) -> isize {
        (self.stride * size_of::<f32>()) as isize
    }

    /// Everything from one cell on, and the values from one row to the next.
    pub(crate) fn tail(&self, row: usize, column: usize) -> (&'a [f32], usize) {
        (&self.values[row * self.stride + column..], self.stride)
    }

    /// The rows without their first `start` columns.
    pub(crate) fn skip_columns(self, start: usize) -> Self {
        Self { values: &self.values[start..], width: self.width - start, ..self }
    }
}

/// Rows of which each task writes its own rectangle.
pub(crate) struct OutputRows<'a> {
    values: SharedSlice<'a, f32>,
    stride: usize,
}

impl<'a> OutputRows<'a> {
    pub(crate) fn new(values: &'a mut [f32], width: usize) -> Self {
        Self { values: SharedSlice::new(values), stride: stride(width) }
    }

    /// Rows that fill `values`, whatever their padding.
    pub(crate) fn filling(values: &'a mut [f32], rows: usize) -> Self {
        Self { stride: values.len() / rows, values: SharedSlice::new(values) }
    }

    #[inline(always)]
    pub(crate) fn row_bytes(&self) -> isize {
        (self.stride * size_of::<f32>()) as isize
    }

    /// # Safety
    /// No other part that overlaps this one may be alive.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that the part is unique")]
    pub(crate) unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        let start = row * self.stride;
        // SAFETY: the caller's promise is the same.
        unsafe { self.values.part(start + columns.start..start + columns.end) }
    }
}

/// Piece `index` of `0..total`, cut into pieces of `size`.
#[inline(always)]
pub(crate) fn piece(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}
