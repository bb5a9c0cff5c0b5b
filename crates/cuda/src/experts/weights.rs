//! Packs the experts' matrices, so that each expert begins a row block.

use ninfer_program::Mlp;
use ninfer_weights::{Interleaving, Matrix};

use super::parameters::{ExpertEpilogue, ExpertWeights};
use crate::CudaError;
use crate::driver::Ptr;
use crate::loader::Loader;
use crate::matmul::{DeviceWeights, TILE_ROWS};

/// A row of activations, or an expert's rows, rounded up to whole row blocks.
pub(super) fn padded(width: usize) -> usize {
    width.next_multiple_of(TILE_ROWS)
}

/// Where the rows before, between and after an MLP's projections are.
#[derive(Clone, Copy)]
pub(super) struct MlpActivations {
    pub(super) normalised: Ptr,
    pub(super) inner: Ptr,
    pub(super) results: Ptr,
}

/// `up` is absent when it has the gate's format, since `gate` then holds both.
#[derive(Default)]
pub(super) struct MlpProjections {
    pub(super) gate: ExpertWeights,
    pub(super) up: ExpertWeights,
    pub(super) down: ExpertWeights,
}

pub(super) fn pack_mlp(
    loader: &mut Loader,
    weights: &mut DeviceWeights,
    mlp: &Mlp,
    at: MlpActivations,
) -> Result<MlpProjections, CudaError> {
    let mut pack_inner = |parts: &[&Matrix], epilogue| -> Result<ExpertWeights, CudaError> {
        let packed = pack_projection(loader, weights, parts, mlp.width(), epilogue)?;
        Ok(ExpertWeights { inputs: at.normalised, outputs: at.inner, ..packed })
    };
    let mut projections = MlpProjections::default();
    if mlp.gate.format() == mlp.up.format() {
        projections.gate = pack_inner(&[&mlp.gate, &mlp.up], ExpertEpilogue::Gated)?;
    } else {
        projections.gate = pack_inner(&[&mlp.gate], ExpertEpilogue::Gate)?;
        projections.up = pack_inner(&[&mlp.up], ExpertEpilogue::Up)?;
    }
    let hidden = mlp.gate.cols();
    let down = pack_projection(loader, weights, &[&mlp.down], hidden, ExpertEpilogue::Result)?;
    projections.down = ExpertWeights { inputs: at.inner, outputs: at.results, ..down };
    Ok(projections)
}

/// Packs experts that each have `width` rows in every one of `parts`. The caller says where the
/// inputs and outputs are.
pub(super) fn pack_projection(
    loader: &mut Loader,
    weights: &mut DeviceWeights,
    parts: &[&Matrix],
    width: usize,
    epilogue: ExpertEpilogue,
) -> Result<ExpertWeights, CudaError> {
    let parts: Vec<Matrix> = parts.iter().copied().cloned().collect();
    Ok(ExpertWeights {
        weights: weights.interleaved(loader, &parts, row_order(parts.len(), width))?,
        input_stride: padded(parts[0].cols()) as u32,
        output_stride: padded(width) as u32,
        row_blocks: (parts.len() * padded(width) / TILE_ROWS) as u32,
        width: width as u32,
        epilogue,
        ..ExpertWeights::default()
    })
}

/// Each row block takes equally many rows from each part.
fn row_order(parts: usize, width: usize) -> Interleaving {
    Interleaving { parts, run: TILE_ROWS / parts, expert_rows: width, padded_rows: padded(width) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_expert_begins_a_row_block_with_gate_over_up() {
        let sources = [0, 7, 8, 16, 34, 35, 63, 64, 72, 128].map(|index| {
            let source = row_order(2, 19).source(index);
            (source.part, source.row)
        });
        let expected =
            [(0, 0), (0, 7), (1, 0), (0, 8), (0, 18), (0, 18), (1, 18), (0, 19), (1, 19), (0, 38)];
        assert_eq!(sources, expected);
    }
}
