//! FP8 matrices with a scale per tensor, per row or per block of 128.

use std::ops::Range;

use super::safetensors::RawTensor;
use super::{TakeScale, missing_scale, scheme};
use crate::plane::Plane;
use crate::tensor::flatten;
use crate::{Code, FileFault, Format, Matrix, Row, RowSource, Tensor};

const BLOCK: usize = 128;

pub(super) fn is_matrix(name: &str, tensor: &RawTensor) -> bool {
    // NVFP4's scales have the same type.
    let is_scale = name.ends_with("_scale");
    tensor.dtype == "F8_E4M3" && tensor.shape.len() >= 2 && tensor.elements() > 0 && !is_scale
}

/// Joins FP8 codes with their scales, which `take` removes from the checkpoint.
pub(super) fn join(
    name: &str,
    codes: RawTensor,
    take: &mut TakeScale<'_>,
) -> Result<Tensor, FileFault> {
    // Despite its name, `weight_scale_inv` multiplies, as the others do.
    let scales = take(&["_scale", "_scale_inv", "_weight_scale"])
        .ok_or_else(|| missing_scale(name, "weight_scale"))?;
    let Some(scale_format) = scales.float_format() else {
        return Err(scheme::refuse(format_args!("FP8 with {:?} scales (MXFP8)", scales.dtype)));
    };
    let Some(grid) = ScaleGrid::find(&codes.shape, &scales.shape) else {
        return Err(scheme::refuse(format_args!(
            "FP8 with {:?} scales for {:?} weights",
            scales.shape, codes.shape
        )));
    };
    let (rows, cols) = flatten(&codes.shape);
    let format = if grid.scales_per_row > 1 { Format::Fp8Block } else { Format::Fp8 };
    let source = Fp8 {
        codes: Plane::new(codes.blob, rows),
        scales: Plane::new(scales.blob, grid.scale_row(rows - 1) + 1),
        scale_code: scale_format.code(),
        grid,
    };
    Ok(Tensor::new(codes.shape, Matrix::new(format, rows, cols, source)))
}

/// Which weights share a scale. A tensor of rank 3 stacks one matrix per expert.
struct ScaleGrid {
    matrix_rows: usize,
    rows_per_scale: usize,
    scales_per_row: usize,
}

impl ScaleGrid {
    fn find(weights: &[usize], scales: &[usize]) -> Option<Self> {
        let &[ref stack @ .., rows, cols] = weights else { return None };
        if scales.iter().all(|&size| size == 1) {
            let all = flatten(weights).0;
            return Some(Self { matrix_rows: all, rows_per_scale: all, scales_per_row: 1 });
        }
        let blocks = cols.div_ceil(BLOCK);
        // Writers disagree on where to put dimensions of size one.
        let is_significant = |size: &&usize| **size != 1;
        let fits = |&(rows_per_scale, scales_per_row): &(usize, usize)| {
            let last = [rows.div_ceil(rows_per_scale), scales_per_row];
            stack
                .iter()
                .chain(&last)
                .filter(is_significant)
                .eq(scales.iter().filter(is_significant))
        };
        // With as many rows as blocks, only the last dimension tells rows from blocks.
        let by_block = scales.len() >= 2 && scales.last() == Some(&blocks);
        let order = if by_block {
            [(BLOCK, blocks), (1, blocks), (1, 1), (rows, 1)]
        } else {
            [(1, 1), (rows, 1), (BLOCK, blocks), (1, blocks)]
        };
        let (rows_per_scale, scales_per_row) = order.into_iter().find(fits)?;
        Some(Self { matrix_rows: rows, rows_per_scale, scales_per_row })
    }

    fn scale_row(&self, row: usize) -> usize {
        let per_matrix = self.matrix_rows.div_ceil(self.rows_per_scale);
        row / self.matrix_rows * per_matrix + row % self.matrix_rows / self.rows_per_scale
    }
}

struct Fp8 {
    codes: Plane,
    scales: Plane,
    scale_code: Code,
    grid: ScaleGrid,
}

impl RowSource for Fp8 {
    fn read(&self, index: usize, row: &mut Row) {
        let codes = self.codes.row(index);
        let (real, padding) = row.codes.split_at_mut(codes.len());
        real.copy_from_slice(&codes);
        padding.fill(0);
        let stored = self.scales.row(self.grid.scale_row(index));
        let stored = stored.chunks(self.scale_code.unpacked_bytes());
        for (scale, bytes) in row.wide_scales.iter_mut().zip(stored) {
            *scale = self.scale_code.level(bytes);
        }
    }

    fn release(&self, rows: Range<usize>) {
        self.scales.release(self.grid.scale_row(rows.start)..self.grid.scale_row(rows.end - 1) + 1);
        self.codes.release(rows);
    }
}
