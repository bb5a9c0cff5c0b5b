//! Resizing: across, then down, with rounding to bytes after each pass.
//!
//! Both passes are weighted sums of whole rows, which the compiler vectorises. For the pass across,
//! a block of rows is transposed so that each of its columns is a short row.

use std::borrow::Cow;

use rayon::prelude::*;

use crate::taps::Taps;
use crate::{Arithmetic, Filter, Rgb, Size};

/// Rows in a block.
const BLOCK_ROWS: usize = 16;
/// Bytes summed at once: one column of a block.
const LANES: usize = 3 * BLOCK_ROWS;

impl Rgb {
    /// The picture at another size, antialiased.
    ///
    /// # Panics
    /// If `size` is empty.
    pub fn resize(&self, size: Size, filter: Filter, arithmetic: Arithmetic) -> Self {
        let taps = |from: u32, to: u32| Taps::new(from as usize, to as usize, filter, arithmetic);
        let from = self.size();
        let from_row = 3 * from.width as usize;
        let row = 3 * size.width as usize;
        let mut data = Cow::Borrowed(self.data());
        if size.width != from.width {
            let taps = taps(from.width, size.width);
            let mut output = vec![0; row * from.height as usize];
            (output.par_chunks_mut(BLOCK_ROWS * row).zip(data.par_chunks(BLOCK_ROWS * from_row)))
                .for_each_init(
                    || (vec![[0; BLOCK_ROWS]; from_row], vec![[0; BLOCK_ROWS]; row]),
                    |(columns, sums), (output, block)| across(&taps, block, columns, sums, output),
                );
            data = Cow::Owned(output);
        }
        if size.height != from.height {
            let taps = taps(from.height, size.height);
            let mut output = vec![0; row * size.height as usize];
            output.par_chunks_mut(row).enumerate().for_each(|(y, output)| {
                blend(&taps, y, &data, row, output);
            });
            data = Cow::Owned(output);
        }
        Self::new(size, data.into_owned())
    }
}

fn across(
    taps: &Taps,
    block: &[u8],
    columns: &mut [[u8; BLOCK_ROWS]],
    sums: &mut [[u8; BLOCK_ROWS]],
    output: &mut [u8],
) {
    for (y, row) in block.chunks_exact(columns.len()).enumerate() {
        for (column, &byte) in columns.iter_mut().zip(row) {
            column[y] = byte;
        }
    }
    blend(taps, 0, columns.as_flattened(), LANES, sums.as_flattened_mut());
    for (y, row) in output.chunks_exact_mut(sums.len()).enumerate() {
        for (byte, column) in row.iter_mut().zip(&*sums) {
            *byte = column[y];
        }
    }
}

/// Fills the rows of `output`, which start at row `first`. All rows hold `length` bytes.
fn blend(taps: &Taps, first: usize, input: &[u8], length: usize, output: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(taps: &Taps, first: usize, input: &[u8], length: usize, output: &mut [u8]) {
            blend_rows(taps, first, input, length, output);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { wide(taps, first, input, length, output) };
    }
    blend_rows(taps, first, input, length, output);
}

#[inline(always)]
fn blend_rows(taps: &Taps, first: usize, input: &[u8], length: usize, output: &mut [u8]) {
    for (position, row) in (first..).zip(output.chunks_exact_mut(length)) {
        let (top, weights) = taps.at(position);
        let input = &input[top * length..];
        let (runs, rest) = row.as_chunks_mut::<LANES>();
        for (run, output) in runs.iter_mut().enumerate() {
            *output = sum(weights, taps.shift, &input[run * LANES..], length);
        }
        for (x, output) in (runs.len() * LANES..).zip(rest) {
            [*output] = sum(weights, taps.shift, &input[x..], length);
        }
    }
}

#[inline(always)]
fn sum<const N: usize>(weights: &[i32], shift: u32, input: &[u8], stride: usize) -> [u8; N] {
    let mut sums = [1 << (shift - 1); N];
    for (row, &weight) in weights.iter().enumerate() {
        for (sum, &byte) in sums.iter_mut().zip(&input[row * stride..][..N]) {
            *sum = weight.wrapping_mul(byte.into()).wrapping_add(*sum);
        }
    }
    let mut bytes = [0; N];
    for (byte, sum) in bytes.iter_mut().zip(sums) {
        *byte = (sum >> shift).clamp(0, 255) as u8;
    }
    bytes
}
