//! Which GEMM kernel a step gets, and how its groups are shaped.

use ninfer_gpu::{GemmShape, InputForm, PANEL_ROWS, Tile};
use ninfer_weights::{Code, Format};

use crate::abilities::{Abilities, GROUP, MatrixUnits};

const DOT_TILES: &[Tile] = &[
    Tile { rows: 1, up_to: 1 },
    Tile { rows: 4, up_to: 12 },
    Tile { rows: 16, up_to: usize::MAX },
];
const MATRIX_TILES: &[Tile] = &[
    Tile { rows: 1, up_to: 1 },
    Tile { rows: 4, up_to: 8 },
    Tile { rows: 32, up_to: 64 },
    Tile { rows: 128, up_to: usize::MAX },
];
/// Small matrices take more instructions and registers for a tile of the same size.
const SMALL_MATRIX_TILES: &[Tile] = &[
    Tile { rows: 1, up_to: 1 },
    Tile { rows: 4, up_to: 8 },
    Tile { rows: 32, up_to: 32 },
    Tile { rows: 64, up_to: usize::MAX },
];
/// Tiles from this many rows on are for the matrix units.
const LEAST_MATRIX_ROWS: usize = 32;

pub(crate) fn tiles(abilities: &Abilities, formats: &[Format]) -> &'static [Tile] {
    // A file keeps a matrix in single precision for a reason: routers are.
    let fits_halves = !formats.contains(&Format::F32);
    match abilities.matrices.filter(|_| fits_halves) {
        None => DOT_TILES,
        Some(units) if units.size < 16 => SMALL_MATRIX_TILES,
        Some(_) => MATRIX_TILES,
    }
}

/// Whether a byte holds each of a format's levels.
pub(crate) fn has_byte_codes(format: Format) -> bool {
    !matches!(format.code(), Code::F32 | Code::F16 | Code::Bf16 | Code::E4m3)
}

pub(crate) fn gemm_shape(
    abilities: &Abilities,
    shares_memory: bool,
    tile: Tile,
    format: Format,
    chunks: usize,
) -> GemmShape {
    if let Some(units) = abilities.matrices.filter(|_| tile.rows >= LEAST_MATRIX_ROWS) {
        return GemmShape {
            tile_rows: tile.rows,
            row_blocks: if tile.rows < 128 { 4 } else { 8 },
            group: (MatrixParts::COUNT * units.sub_group).clamp(64, GROUP),
            input: InputForm::HalfRows,
        };
    }
    // With few input rows, only many K splits keep enough reads in flight.
    let (row_blocks, k_splits) = if tile.rows <= 4 && chunks >= 64 { (1, 32) } else { (2, 8) };
    // On a card, one short row is multiplied in less time than another launch takes to round it.
    let is_short = tile.rows == 1 && chunks <= 32 && !shares_memory;
    let takes_bytes = abilities.integer_dots && has_byte_codes(format) && !is_short;
    GemmShape {
        tile_rows: tile.rows,
        row_blocks,
        group: row_blocks * PANEL_ROWS * k_splits,
        input: if takes_bytes { InputForm::Int8Chunks } else { InputForm::Floats },
    }
}

/// How a group of gemm_matrices.wgsl divides its work.
pub(crate) struct MatrixParts {
    /// Parts along the tokens.
    pub(crate) down: usize,
    /// Parts along the outputs.
    pub(crate) across: usize,
    /// The chunks that are in workgroup memory together.
    pub(crate) step: usize,
}

impl MatrixParts {
    const COUNT: usize = 8;

    pub(crate) fn new(units: &MatrixUnits, shape: &GemmShape) -> Self {
        let outputs = 2 * PANEL_ROWS * shape.row_blocks;
        let results = Self::COUNT * units.size * 16 * 4 + shape.tile_rows * 8 + 64;
        let staged = |step: usize| (shape.tile_rows + outputs) * (4 * step + 1) * 16;
        // A longer step saves barriers, until each work-item has a chunk of weights to decode.
        let suits = |&step: &usize| {
            outputs * step <= shape.group && staged(step) + results <= units.shared_bytes
        };
        let step = [4, 2].into_iter().find(suits).unwrap_or(1);
        Self { down: 2, across: Self::COUNT / 2, step }
    }
}
