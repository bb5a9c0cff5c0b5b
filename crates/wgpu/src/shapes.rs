//! Which kernel of GEMM or attention a step gets, and how its groups are shaped.

use ninfer_gpu::{GemmShape, HeadShape, InputForm, PANEL_ROWS, Tile};
use ninfer_weights::{Code, Format};

use crate::abilities::{Abilities, MatrixUnits};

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
            group: units.group(gemm_parts(&units)),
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

/// The sub-groups that share a tile of gemm_matrices.wgsl. Fewer load less for each product, and need
/// more registers.
pub(crate) fn gemm_parts(units: &MatrixUnits) -> usize {
    if units.size < 16 { MatrixUnits::MOST_PARTS } else { 4 }
}

/// The chunks that gemm_matrices.wgsl has in workgroup memory together.
pub(crate) fn gemm_step(units: &MatrixUnits, shape: &GemmShape) -> usize {
    let outputs = 2 * PANEL_ROWS * shape.row_blocks;
    let results = gemm_parts(units) * units.size * 16 * 4 + shape.tile_rows * 8 + 64;
    let staged = |step: usize| (shape.tile_rows + outputs) * (4 * step + 1) * 16;
    // A longer step saves barriers, and takes registers for the chunks that are read ahead.
    let suits = |&step: &usize| {
        outputs * step <= 2 * shape.group && staged(step) + results <= units.shared_bytes
    };
    [4, 2].into_iter().find(suits).unwrap_or(1)
}

/// The tile of attend_matrices.wgsl. The larger needs 37 KiB of workgroup memory, and too many
/// registers for the widest heads.
pub(crate) fn long_query_tile(units: &MatrixUnits, heads: HeadShape) -> usize {
    if units.shared_bytes >= 40 << 10 && heads.quads <= 64 { 64 } else { 32 }
}
