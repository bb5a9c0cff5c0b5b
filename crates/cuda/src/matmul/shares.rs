//! Divides a grid among the matrices of one launch.

/// One matrix's share of a grid: the end of `MatrixSegment` in products.cuh.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(super) struct BlockShare {
    pub(super) first_block: u32,
    pub(super) blocks: u32,
    /// In a GEMM, the block tiles that are not split along K.
    pub(super) whole_block_tiles: u32,
    /// In a GEMM, the tiles along K that each block takes of the other block tiles.
    pub(super) stream_k_tiles: u32,
}

/// Divides blocks in proportion to costs. Each count is rounded up, and the largest pays for that.
pub(super) fn apportion(blocks: u32, costs: &[u64]) -> Vec<u32> {
    let total: u64 = costs.iter().sum();
    let largest = (0..costs.len()).max_by_key(|&index| costs[index]).unwrap_or(0);
    let mut counts: Vec<u32> =
        costs.iter().map(|cost| (cost * u64::from(blocks)).div_ceil(total) as u32).collect();
    let excess = counts.iter().sum::<u32>() - blocks;
    counts[largest] = counts[largest].saturating_sub(excess).max(1);
    counts
}

/// Gives each share the blocks after those of the one before it.
pub(super) fn end_to_end(shares: impl Iterator<Item = BlockShare>) -> Vec<BlockShare> {
    let mut placed = Vec::new();
    let mut first_block = 0;
    for share in shares {
        placed.push(BlockShare { first_block, ..share });
        first_block += share.blocks;
    }
    placed
}
