//! The tiles of multiply.cl, and how its groups are shaped.

use ninfer_gpu::{GemmShape, InputForm, PANEL_ROWS, Tile};
use ninfer_weights::{Format, Scaling};

use crate::tuning::Abilities;

const LARGE_TILE: Tile = Tile { rows: 16, up_to: usize::MAX };
const GPU_TILES: &[Tile] = &[Tile { rows: 1, up_to: 1 }, Tile { rows: 4, up_to: 12 }, LARGE_TILE];
const PROCESSOR_TILES: &[Tile] = &[Tile { rows: 1, up_to: 1 }, Tile { rows: 8, up_to: usize::MAX }];

pub(crate) fn tiles(abilities: &Abilities) -> &'static [Tile] {
    if abilities.gpu { GPU_TILES } else { PROCESSOR_TILES }
}

pub(crate) fn gemm_shape(
    abilities: &Abilities,
    largest_group: usize,
    tile: Tile,
    format: Format,
    chunks: usize,
) -> GemmShape {
    // With few input rows, only many K splits keep enough reads in flight.
    let (row_blocks, k_splits) = match tile.rows {
        _ if !abilities.gpu => (2, 1),
        1 if chunks >= 64 => (1, 32),
        1 => (1, 8),
        4 => (2, 8),
        _ => (8, 1),
    };
    // Only large tiles are bound by arithmetic, and unquantised weights may not fit a half.
    let takes_halves = abilities.half && tile == LARGE_TILE && format.scaling() != Scaling::None;
    GemmShape {
        tile_rows: tile.rows,
        row_blocks,
        group: largest_group.min(row_blocks * PANEL_ROWS * k_splits),
        input: if takes_halves { InputForm::HalfChunks } else { InputForm::Floats },
    }
}
