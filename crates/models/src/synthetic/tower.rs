//! A tower with random weights.

use std::path::Path;

use ninfer_weights::{Format, Matrix};

use super::scattered;
use crate::processor;
use crate::tower::{Parts, Piece, Shape, Slot};

/// Past the seeds of every text model.
const FIRST_SEED: u64 = 1 << 32;

pub(crate) fn tower(path: &Path, shape: Shape) -> Parts {
    let draw = |(Slot { weight, rows, cols }, seed): (Slot, u64)| {
        let matrix = match weight.piece {
            _ if weight.bias => scattered(rows, cols, seed, 0.0, 0.1),
            norm if norm.is_norm() => scattered(rows, cols, seed, 1.0, 0.1),
            Piece::Positions => Matrix::random(Format::Bf16, rows, cols, seed, 0.5),
            _ => Matrix::random(Format::Bf16, rows, cols, seed, 1.0 / (cols as f32).sqrt()),
        };
        (weight, matrix)
    };
    let weights = shape.slots().into_iter().zip(FIRST_SEED..).map(draw).collect();
    let files = processor::published_qwen(&shape, &[0.5; 3].into(), &[0.5; 3].into());
    Parts { path: path.to_owned(), shape, weights, files }
}
