//! Puts a delta net's value heads back from GGUF's order into a checkpoint's.

use std::ops::Range;

use ninfer_program::HeadOrder;
use ninfer_weights::{Format, Matrix, Row, RowSource};

use crate::config::Config;
use crate::parameter::{Parameter, Part};

/// `matrix` in grouped order. Moving columns cuts through quantisation blocks, so the output
/// projection comes back in single precision.
pub(crate) fn regroup(config: &Config, parameter: Parameter, matrix: &Matrix) -> Matrix {
    let shape = config.layer(parameter).and_then(|layer| layer.delta_net);
    let Some(shape) = shape.filter(|shape| shape.head_order == HeadOrder::Tiled) else {
        return matrix.clone();
    };
    let run = shape.value_heads / shape.key_heads;
    // Where each index comes from, when `before` fixed ones precede heads of `width`.
    let sources = |before: usize, width: usize| -> Vec<usize> {
        let tiled = (0..shape.value_heads).map(|head| head % run * shape.key_heads + head / run);
        let moved = tiled.flat_map(|head| before + head * width..before + (head + 1) * width);
        (0..before).chain(moved).collect()
    };
    let by_column = |sources| {
        let source = Columns { matrix: matrix.clone(), sources };
        Matrix::new(Format::F32, matrix.rows(), matrix.cols(), source)
    };
    match parameter.part {
        Part::DeltaValue | Part::DeltaZ => matrix.select(sources(0, shape.value_dim)),
        Part::DeltaA | Part::DeltaB | Part::ALog | Part::DtBias => matrix.select(sources(0, 1)),
        Part::Convolution => by_column(sources(2 * shape.key_width(), shape.value_dim)),
        Part::DeltaOutput => by_column(sources(0, shape.value_dim)),
        _ => matrix.clone(),
    }
}

struct Columns {
    matrix: Matrix,
    sources: Vec<usize>,
}

impl RowSource for Columns {
    fn read(&self, index: usize, row: &mut Row) {
        let values = self.matrix.slice(index..index + 1).to_values();
        for (code, &source) in row.codes.as_chunks_mut().0.iter_mut().zip(&self.sources) {
            *code = values[source].to_le_bytes();
        }
    }

    fn release(&self, rows: Range<usize>) {
        self.matrix.release_rows(rows);
    }
}
