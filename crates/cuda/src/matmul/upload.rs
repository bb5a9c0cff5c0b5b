//! Streams a matrix to the card: each core repacks a few row blocks at a time and copies them.

use std::array;
use std::ops::Range;

use ninfer_weights::{Matrix, Row};
use rayon::prelude::*;

use super::layout::{DeviceMatrix, TILE_COLS, TILE_ROWS, TileLayout};
use super::repack;
use crate::CudaError;
use crate::driver::Ptr;
use crate::loader::Loader;

/// Large enough to hide the cost of a copy, and small enough to give every core some.
const PIECE_BYTES: usize = 1 << 20;

/// Packs `matrix` into memory of its own. The caller reports the progress.
pub(super) fn upload(
    loader: &mut Loader,
    matrix: &Matrix,
    codebook: Ptr,
) -> Result<DeviceMatrix, CudaError> {
    let layout = TileLayout::of(matrix.format());
    let row_blocks = matrix.rows().div_ceil(TILE_ROWS);
    let k_tiles = matrix.cols().div_ceil(TILE_COLS);
    let row_block_bytes = k_tiles * layout.tile_bytes();
    let tiles = loader.alloc_weights(row_blocks * row_block_bytes);
    let row_scales = if layout.has_row_scales() {
        loader.alloc_weights(4 * row_blocks * TILE_ROWS)
    } else {
        Ptr::NULL
    };
    let packed = DeviceMatrix {
        tiles,
        row_scales,
        codebook,
        layout: layout.number(),
        tile_bytes: layout.tile_bytes() as u32,
        row_blocks: row_blocks as u32,
        k_tiles: k_tiles as u32,
    };
    if loader.is_dry() {
        return Ok(packed);
    }

    let loader = &*loader;
    let per_piece = PIECE_BYTES.div_ceil(row_block_bytes);
    (0..row_blocks.div_ceil(per_piece)).into_par_iter().try_for_each(|piece| {
        let first = piece * per_piece;
        upload_piece(loader, matrix, &packed, first..row_blocks.min(first + per_piece))
    })?;
    Ok(packed)
}

fn upload_piece(
    loader: &Loader,
    matrix: &Matrix,
    packed: &DeviceMatrix,
    row_blocks: Range<usize>,
) -> Result<(), CudaError> {
    let has_row_scales = TileLayout::of(matrix.format()).has_row_scales();
    let row_block_bytes = packed.k_tiles as usize * packed.tile_bytes as usize;
    let mut rows: [Row; TILE_ROWS] = array::from_fn(|_| matrix.blank_row());
    let mut words = vec![0u32; row_blocks.len() * row_block_bytes / 4];
    let mut row_scales = Vec::new();
    for (row_block, words) in row_blocks.clone().zip(words.chunks_exact_mut(row_block_bytes / 4)) {
        // Rows past the matrix's last keep what they held. That is finite, and their products are
        // never stored.
        for (row, index) in rows.iter_mut().zip(row_block * TILE_ROWS..matrix.rows()) {
            matrix.read(index, row);
            repack::unsign_scales(row);
        }
        repack::row_block(&rows, words);
        if has_row_scales {
            row_scales.extend(rows.iter().map(|row| row.wide_scales[0]));
        }
    }
    let first_row = row_blocks.start * TILE_ROWS;
    matrix.release_rows(first_row..matrix.rows().min(row_blocks.end * TILE_ROWS));
    loader.write(packed.row_scales.offset(4 * first_row), bytemuck::cast_slice(&row_scales))?;
    let tiles = packed.tiles.offset(row_blocks.start * row_block_bytes);
    loader.write(tiles, bytemuck::cast_slice(&words))
}
