//! Streams a matrix to the card: each core repacks a few strips at a time and copies them.

use std::array;

use ninfer_weights::{Matrix, Row};
use rayon::prelude::*;

use super::layout::{Layout, Packed, TILE_COLS, TILE_ROWS};
use super::repack;
use crate::CudaError;
use crate::driver::Ptr;
use crate::loader::Loader;

/// Large enough to hide the cost of a copy, and small enough to give every core some.
const PIECE_BYTES: usize = 1 << 20;

/// Packs `matrix` into memory of its own. The caller reports the progress.
pub(super) fn upload(loader: &mut Loader, matrix: &Matrix) -> Result<Packed, CudaError> {
    let layout = Layout::of(matrix.format());
    let (strips, strip_tiles) =
        (matrix.rows().div_ceil(TILE_ROWS), matrix.cols().div_ceil(TILE_COLS));
    let strip_bytes = strip_tiles * layout.tile_bytes();
    let packed = Packed {
        tiles: loader.alloc(strips * strip_bytes),
        row_scales: match layout.has_row_scales() {
            true => loader.alloc(4 * strips * TILE_ROWS),
            false => Ptr::NULL,
        },
        layout: layout.number(),
        tile_bytes: layout.tile_bytes() as u32,
        strips: strips as u32,
        strip_tiles: strip_tiles as u32,
    };
    if loader.is_dry() {
        return Ok(packed);
    }

    let loader = &*loader;
    let piece = PIECE_BYTES.div_ceil(strip_bytes);
    (0..strips.div_ceil(piece)).into_par_iter().try_for_each(|index| {
        let (first, count) = (index * piece, piece.min(strips - index * piece));
        let mut rows: [Row; TILE_ROWS] = array::from_fn(|_| matrix.blank_row());
        let (mut words, mut row_scales) = (vec![0u32; count * strip_bytes / 4], Vec::new());
        for (strip, words) in (first..).zip(words.chunks_exact_mut(strip_bytes / 4)) {
            // Rows past the last keep what they held, which is valid and never stored.
            for (row, index) in rows.iter_mut().zip(strip * TILE_ROWS..matrix.rows()) {
                matrix.read(index, row);
                repack::unsign_scales(row);
            }
            repack::strip(&rows, words);
            if layout.has_row_scales() {
                row_scales.extend(rows.iter().map(|row| row.wide_scales[0]));
            }
        }
        matrix.release_rows(first * TILE_ROWS..matrix.rows().min((first + count) * TILE_ROWS));
        let scales_at = packed.row_scales.offset(4 * first * TILE_ROWS);
        loader.write(scales_at, bytemuck::cast_slice(&row_scales))?;
        loader.write(packed.tiles.offset(first * strip_bytes), bytemuck::cast_slice(&words))
    })?;
    Ok(packed)
}
