//! Cuts a Linear's matrices into slices that are expanded to INT8, one after another, in scratch
//! memory.

use super::layout::{DeviceMatrix, TILE_COLS, TILE_ROWS};
use super::matrix_set::MatrixSet;
use super::parameters::{ExpandParameters, MAX_SEGMENTS, MatrixSegment};
use crate::card::Card;
use crate::driver::Ptr;

/// `ByteTile::bytes` of byte_tile.cuh.
const TILE_BYTES: usize = TILE_ROWS * (TILE_COLS + 4);
/// A matrix is cut only between block tiles.
const CUT_ROW_BLOCKS: u32 = 16;

/// What one launch of a GEMM multiplies by, and what must be expanded for it first.
pub(super) struct Slice {
    pub(super) expansions: Vec<ExpandParameters>,
    pub(super) set: MatrixSet,
}

/// The most that a slice takes. Cards with wgmma have memory to spare, and lose more by each launch's
/// last wave. On the others, this much stays in the L2 cache of most.
pub(super) fn slice_limit(card: &Card) -> usize {
    if card.capabilities.wgmma { 192 << 20 } else { 32 << 20 }
}

fn expanded_bytes(matrix: &DeviceMatrix) -> usize {
    matrix.row_blocks as usize * matrix.k_tiles as usize * TILE_BYTES
}

/// The segments of each slice of a set.
fn cut(set: &MatrixSet, limit: usize) -> Vec<Vec<MatrixSegment>> {
    let mut slices: Vec<Vec<MatrixSegment>> = Vec::new();
    for segment in set.segments() {
        let DeviceMatrix { row_blocks, k_tiles, .. } = segment.matrix;
        let cut_bytes = (CUT_ROW_BLOCKS * k_tiles) as usize * TILE_BYTES;
        let cuts = row_blocks.div_ceil(CUT_ROW_BLOCKS);
        let pieces = cuts.div_ceil((limit / cut_bytes).max(1) as u32);
        let each = cuts.div_ceil(pieces) * CUT_ROW_BLOCKS;
        for first in (0..row_blocks).step_by(each as usize) {
            let piece = set.row_blocks_of(segment, first..row_blocks.min(first + each));
            let has_room = |slice: &&mut Vec<MatrixSegment>| {
                slice.len() < MAX_SEGMENTS && bytes(slice) + expanded_bytes(&piece.matrix) <= limit
            };
            match slices.last_mut().filter(has_room) {
                Some(slice) => slice.push(piece),
                None => slices.push(vec![piece]),
            }
        }
    }
    slices
}

fn bytes(slice: &[MatrixSegment]) -> usize {
    slice.iter().map(|segment| expanded_bytes(&segment.matrix)).sum()
}

/// The scratch memory that [`slices`] needs.
pub(super) fn scratch_bytes(sets: &[MatrixSet], limit: usize) -> usize {
    sets.iter().flat_map(|set| cut(set, limit)).map(|slice| bytes(&slice)).max().unwrap_or(0)
}

/// The slices of `sets`, each of which is expanded at `scratch`.
pub(super) fn slices(sets: &[MatrixSet], limit: usize, scratch: Ptr) -> Vec<Slice> {
    let mut slices = Vec::new();
    for set in sets {
        for mut segments in cut(set, limit) {
            let mut expansions = Vec::new();
            let mut expanded = scratch;
            for MatrixSegment { matrix, .. } in &mut segments {
                expansions.push(ExpandParameters { matrix: *matrix, expanded });
                matrix.tiles = expanded;
                matrix.tile_bytes = TILE_BYTES as u32;
                matrix.codebook = Ptr::NULL;
                expanded = expanded.offset(expanded_bytes(matrix));
            }
            slices.push(Slice { expansions, set: set.with_segments(&segments) });
        }
    }
    slices
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::View;
    use crate::matmul::parameters::LinearEpilogue;

    const K_TILES: u32 = 5;
    const LIMIT: usize = 40 * K_TILES as usize * TILE_BYTES;

    /// Each slice's segments, as their first columns, columns, and first row blocks in the matrix.
    fn sliced(epilogue: LinearEpilogue, matrices: &[[u32; 3]]) -> Vec<Vec<[u32; 3]>> {
        let segment = |&[first_column, columns, row_blocks]: &[u32; 3]| MatrixSegment {
            matrix: DeviceMatrix::sized(row_blocks, K_TILES, 1088),
            bias: Ptr(1 << 20),
            first_column,
            columns,
            ..MatrixSegment::default()
        };
        let segments: Vec<_> = matrices.iter().map(segment).collect();
        let sets = [MatrixSet::new(&segments, View::default(), epilogue)];
        assert!(scratch_bytes(&sets, LIMIT) <= LIMIT);
        let describe = |(segment, expansion): (&MatrixSegment, &ExpandParameters)| {
            let first = expansion.matrix.tiles.0 / u64::from(1088 * K_TILES);
            assert_eq!(segment.bias, Ptr((1 << 20) + 64 * first));
            assert_eq!(segment.matrix.row_scales, Ptr::NULL);
            assert_eq!(segment.matrix.tiles, expansion.expanded);
            [segment.first_column, segment.columns, first as u32]
        };
        let all = slices(&sets, LIMIT, Ptr(1 << 30));
        all.iter()
            .map(|it| it.set.segments().iter().zip(&it.expansions).map(describe).collect())
            .collect()
    }

    #[test]
    fn slices_cover_each_column_once_within_the_limit() {
        assert_eq!(
            sliced(LinearEpilogue::Store, &[[0, 1110, 70], [1110, 20, 2]]),
            [vec![[0, 512, 0]], vec![[512, 512, 32], [1024, 86, 64], [1110, 20, 0]]]
        );
        assert_eq!(
            sliced(LinearEpilogue::SwiGlu, &[[0, 509, 64]]),
            [[[0, 256, 0]], [[256, 253, 32]]]
        );
    }
}
