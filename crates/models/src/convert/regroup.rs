//! Puts a delta net's value heads back from GGUF's tiled order into a checkpoint's grouped one.

use std::ops::Range;

use ninfer_weights::{Format, Matrix, Row, RowSource};

use crate::weight::{GgufOrder, TiledHeads};

/// A matrix from a GGUF file, in grouped order. Moving columns cuts through quantisation blocks, so
/// such a matrix comes back in single precision.
pub(super) fn regroup(matrix: &Matrix, order: GgufOrder) -> Matrix {
    match order {
        GgufOrder::TiledRows(heads) => matrix.select(tiled_indices(heads)),
        GgufOrder::TiledColumns(heads) => {
            let source = PermutedColumns { matrix: matrix.clone(), order: tiled_indices(heads) };
            Matrix::new(Format::F32, matrix.rows(), matrix.cols(), source)
        }
        // Adjacent pairs were separated when the matrix was read.
        GgufOrder::Unchanged | GgufOrder::AdjacentPairs { .. } => matrix.clone(),
    }
}

/// For each index in grouped order, where the tiled order has it.
fn tiled_indices(heads: TiledHeads) -> Vec<usize> {
    let per_key_head = heads.value_heads / heads.key_heads;
    let mut indices: Vec<usize> = (0..heads.start).collect();
    for head in 0..heads.value_heads {
        let tiled_head = head % per_key_head * heads.key_heads + head / per_key_head;
        let first = heads.start + tiled_head * heads.width;
        indices.extend(first..first + heads.width);
    }
    indices
}

/// Column `i` is `matrix`'s column `order[i]`.
struct PermutedColumns {
    matrix: Matrix,
    order: Vec<usize>,
}

impl RowSource for PermutedColumns {
    fn read(&self, index: usize, row: &mut Row) {
        let values = self.matrix.slice(index..index + 1).to_values();
        for (code, &column) in row.codes.as_chunks_mut().0.iter_mut().zip(&self.order) {
            *code = values[column].to_le_bytes();
        }
    }

    fn release(&self, rows: Range<usize>) {
        self.matrix.release_rows(rows);
    }
}
