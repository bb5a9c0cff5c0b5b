//! Equal rows of bytes, and the unpacking that several file formats share.

use std::borrow::Cow;
use std::ops::Range;

use crate::{Blob, Format, Matrix, Row, RowSource};

/// The codes, or the scales, of one matrix as a file stores them.
pub(crate) struct Plane {
    blob: Blob,
    row_bytes: usize,
}

impl Plane {
    /// Cuts `blob` into `rows` equal rows.
    pub(crate) fn new(blob: Blob, rows: usize) -> Self {
        Self { row_bytes: blob.len() / rows, blob }
    }

    pub(crate) fn row(&self, index: usize) -> Cow<'_, [u8]> {
        self.blob.read(index * self.row_bytes..(index + 1) * self.row_bytes)
    }

    pub(crate) fn release(&self, rows: Range<usize>) {
        self.blob.release(rows.start * self.row_bytes..rows.end * self.row_bytes);
    }
}

/// A matrix of unscaled floats that `blob` holds row by row.
pub(crate) fn floats(format: Format, cols: usize, blob: Blob) -> Matrix {
    let rows = blob.len() / format.row_bytes(cols);
    Matrix::new(format, rows, cols, Floats(Plane::new(blob, rows)))
}

struct Floats(Plane);

impl RowSource for Floats {
    fn read(&self, index: usize, row: &mut Row) {
        row.codes.copy_from_slice(&self.0.row(index));
    }

    fn floats(&self) -> Option<Cow<'_, [u8]>> {
        Some(self.0.blob.bytes())
    }

    fn release(&self, rows: Range<usize>) {
        self.0.release(rows);
    }
}

/// Spreads each byte over two codes, low nibble first.
pub(crate) fn unpack_nibbles(packed: &[u8], codes: &mut [u8]) {
    for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(packed) {
        *pair = [byte & 15, byte >> 4];
    }
}

/// Eight bytes, of which byte `i` is bit `i` of `bits`.
#[inline(always)]
pub(crate) fn spread_bits(bits: u8) -> u64 {
    static SPREAD: [u64; 256] = {
        let mut spread = [0; 256];
        let mut bits = 1;
        while bits < 256 {
            spread[bits] = spread[bits / 2] << 8 | bits as u64 & 1;
            bits += 1;
        }
        spread
    };
    SPREAD[usize::from(bits)]
}

/// Sets bit 4 of each code from a stream of bits, lowest first.
#[inline(always)]
pub(crate) fn add_fifth_bits(bits: &[u8], codes: &mut [u8]) {
    for (eight, &byte) in codes.as_chunks_mut().0.iter_mut().zip(bits) {
        *eight = (u64::from_le_bytes(*eight) | spread_bits(byte) << 4).to_le_bytes();
    }
}
