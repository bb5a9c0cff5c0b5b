//! Which GEMM kernel takes a number of tokens, and the stream-K schedule of its blocks.

use super::layout::{DeviceMatrix, TILE_ROWS};
use super::operands::Operands;
use super::shares::{BlockShare, apportion, end_to_end};
use crate::card::Card;

/// A GEMM kernel and its block tile. It runs one block on each multiprocessor.
#[derive(Debug)]
pub(super) struct GemmShape {
    /// Its translation unit and entry point.
    pub(super) name: &'static str,
    pub(super) tokens: u32,
    row_blocks: u32,
    pub(super) threads: u32,
    /// The shortest piece of a block tile along K that is worth a reduction.
    min_k_tiles: u32,
    /// The blocks that share a block tile, and that the schedule counts as one.
    pub(super) cluster_blocks: u32,
}

const WGMMA: GemmShape = GemmShape {
    name: "linear_gemm_wgmma_8",
    tokens: 8,
    row_blocks: 16,
    threads: 576,
    min_k_tiles: 4,
    cluster_blocks: 1,
};
const MMA: GemmShape = GemmShape {
    name: "linear_gemm_mma_16",
    tokens: 16,
    row_blocks: 8,
    threads: 256,
    min_k_tiles: 4,
    cluster_blocks: 1,
};
const FP4: GemmShape = GemmShape {
    name: "linear_gemm_fp4_32",
    tokens: 32,
    row_blocks: 16,
    threads: 384,
    min_k_tiles: 4,
    cluster_blocks: 1,
};

const WGMMA_SHAPES: [GemmShape; 5] = [
    WGMMA,
    GemmShape { name: "linear_gemm_wgmma_16", tokens: 16, ..WGMMA },
    GemmShape { name: "linear_gemm_wgmma_32", tokens: 32, ..WGMMA },
    GemmShape { name: "linear_gemm_wgmma_64", tokens: 64, ..WGMMA },
    GemmShape { name: "linear_gemm_wgmma_128", tokens: 128, threads: 384, min_k_tiles: 8, ..WGMMA },
];
const MMA_SHAPES: [GemmShape; 3] = [
    MMA,
    GemmShape { name: "linear_gemm_mma_32", tokens: 32, ..MMA },
    GemmShape { name: "linear_gemm_mma_64", tokens: 64, ..MMA },
];

/// Kernels that multiply in INT8, FP8 or FP4.
pub(super) struct QuantisedShapes {
    /// The shortest step in which they gain.
    pub(super) min_tokens: u32,
    /// Whether they multiply weights that have been expanded to INT8.
    pub(super) expands: bool,
    pub(super) shapes: &'static [GemmShape],
}

const BYTES_MMA: GemmShape = GemmShape { tokens: 128, row_blocks: 16, min_k_tiles: 8, ..MMA };
const BYTES_WGMMA: GemmShape =
    GemmShape { tokens: 256, threads: 384, cluster_blocks: 2, ..BYTES_MMA };

/// Up to 32 tokens, bf16 about keeps up with the memory.
const FP8_MMA: QuantisedShapes = QuantisedShapes {
    min_tokens: 33,
    expands: false,
    shapes: &[
        GemmShape { name: "linear_gemm_fp8_short", tokens: 64, ..MMA },
        GemmShape { name: "linear_gemm_fp8_long", ..BYTES_MMA },
    ],
};
const FP8_WGMMA: QuantisedShapes = QuantisedShapes {
    shapes: &[
        GemmShape { name: "linear_gemm_fp8_short", tokens: 128, ..BYTES_WGMMA },
        GemmShape { name: "linear_gemm_fp8_long", ..BYTES_WGMMA },
    ],
    min_tokens: 65,
    ..FP8_MMA
};
const FP4_SHAPES: QuantisedShapes = QuantisedShapes {
    min_tokens: 17,
    expands: false,
    shapes: &[
        FP4,
        GemmShape { name: "linear_gemm_fp4_64", tokens: 64, min_k_tiles: 8, ..FP4 },
        GemmShape { name: "linear_gemm_fp4_128", tokens: 128, min_k_tiles: 8, ..FP4 },
    ],
};
/// Rounding a tile in registers takes about as long as 32 tokens' bf16 `mma` on a GeForce card.
const INT8_FUSED: QuantisedShapes = QuantisedShapes {
    min_tokens: 33,
    expands: false,
    shapes: &[
        GemmShape { name: "linear_gemm_fused_64", tokens: 64, ..MMA },
        GemmShape { name: "linear_gemm_fused_128", tokens: 128, min_k_tiles: 8, ..MMA },
    ],
};
/// Expanding a tile through memory takes about as long as rounding it in registers twice.
const INT8_MMA: QuantisedShapes = QuantisedShapes {
    min_tokens: 257,
    expands: true,
    shapes: &[GemmShape { name: "linear_gemm_int8", ..BYTES_MMA }],
};
/// With wgmma, bf16 is as fast as rounding in registers.
const INT8_WGMMA: QuantisedShapes = QuantisedShapes {
    shapes: &[GemmShape { name: "linear_gemm_int8", min_k_tiles: 4, ..BYTES_WGMMA }],
    min_tokens: 641,
    ..INT8_MMA
};

/// The most pieces along K that a block tile may have, before a smaller shape is preferred.
const MAX_K_SPLITS: u32 = 3;

impl QuantisedShapes {
    /// The card's kernels for `operands`, from those for the shortest steps on.
    pub(super) fn of(operands: Operands, card: &Card) -> &'static [Self] {
        match (operands, card.capabilities.wgmma) {
            (Operands::Int8, true) => &[INT8_WGMMA],
            (Operands::Int8, false) => &[INT8_FUSED, INT8_MMA],
            (Operands::Fp8, true) => &[FP8_WGMMA],
            (Operands::Fp8, false) => &[FP8_MMA],
            (Operands::Fp4 { .. }, _) => &[FP4_SHAPES],
        }
    }

    /// The index of the shape that holds `tokens`, or of a smaller one if the card is so large that
    /// it would cut each block tile into many pieces, which one block must then add up.
    pub(super) fn choose(&self, card: &Card, matrices: &[DeviceMatrix], tokens: u32) -> usize {
        let suits = |shape: &GemmShape| {
            let block_tiles: u32 =
                matrices.iter().map(|matrix| shape.block_tiles(matrix, tokens)).sum();
            let possible_splits = matrices[0].k_tiles / shape.min_k_tiles;
            possible_splits.min(card.multiprocessors / shape.cluster_blocks / block_tiles)
                <= MAX_K_SPLITS
        };
        let largest = shape_holding(self.shapes, tokens as usize);
        self.shapes[..=largest].iter().rposition(suits).unwrap_or(0)
    }
}

/// The kernels that multiply in bf16, from the smallest block tile to the largest.
pub(super) fn bf16_shapes(card: &Card) -> &'static [GemmShape] {
    if card.capabilities.wgmma { &WGMMA_SHAPES } else { &MMA_SHAPES }
}

/// The index of the first shape that holds `tokens`, or of the last.
pub(super) fn shape_holding(shapes: &[GemmShape], tokens: usize) -> usize {
    shapes.iter().position(|shape| shape.tokens as usize >= tokens).unwrap_or(shapes.len() - 1)
}

impl GemmShape {
    /// Room for the two sets of partial sums that each block may leave for others.
    pub(super) fn partial_bytes(&self, card: &Card) -> usize {
        let blocks = card.multiprocessors / self.cluster_blocks;
        2 * 4 * TILE_ROWS * (blocks * self.row_blocks * self.tokens) as usize
    }

    /// `tokens`, rounded up to whole block tiles.
    pub(super) fn padded_tokens(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.tokens as usize).saturating_mul(self.tokens as usize)
    }

    fn block_tiles(&self, matrix: &DeviceMatrix, tokens: u32) -> u32 {
        matrix.row_blocks.div_ceil(self.row_blocks) * tokens.div_ceil(self.tokens)
    }

    /// Each matrix's share of the grid, as stream_k.cuh reads it.
    pub(super) fn shares(
        &self,
        card: &Card,
        matrices: &[DeviceMatrix],
        tokens: u32,
    ) -> Vec<BlockShare> {
        // A tile takes about as long to multiply by one token as 32 of its bytes take to read.
        let cost = |matrix: &DeviceMatrix| {
            let tile_cost = matrix.tile_cost().max(32 * self.tokens);
            u64::from(self.block_tiles(matrix, tokens)) * u64::from(tile_cost)
        };
        let costs: Vec<_> = matrices.iter().map(cost).collect();
        let blocks = apportion(card.multiprocessors / self.cluster_blocks, &costs);
        end_to_end(matrices.iter().zip(blocks).map(|(matrix, blocks)| {
            self.schedule(self.block_tiles(matrix, tokens), matrix.k_tiles, blocks)
        }))
    }

    fn schedule(&self, block_tiles: u32, k_tiles: u32, blocks: u32) -> BlockShare {
        let waves = block_tiles.div_ceil(blocks);
        // The time of each way, in tiles. A reduction costs about half as much as the shortest piece.
        let whole_time = waves * k_tiles;
        let stream_k_time = (block_tiles * k_tiles).div_ceil(blocks) + self.min_k_tiles / 2;
        // Stream-K must gain over 2%.
        if 50 * whole_time <= 51 * stream_k_time || k_tiles <= self.min_k_tiles {
            let blocks = blocks.min(block_tiles);
            return BlockShare { blocks, whole_block_tiles: block_tiles, ..BlockShare::default() };
        }
        // With few waves, the last full one is cut too, so that a block tile has few pieces. With
        // many, blocks that stay in step share more of what they read.
        let whole_waves = if waves > 3 { waves - 1 } else { waves.saturating_sub(2) };
        let whole_block_tiles = whole_waves * blocks;
        let tiles = (block_tiles - whole_block_tiles) * k_tiles;
        let stream_k_tiles = tiles.div_ceil(blocks).max(self.min_k_tiles);
        let blocks = if whole_block_tiles > 0 { blocks } else { tiles.div_ceil(stream_k_tiles) };
        BlockShare { first_block: 0, blocks, whole_block_tiles, stream_k_tiles }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_shares(card: &Card, shape: &GemmShape, row_blocks: u32, k_tiles: u32, tokens: u32) {
        let matrices =
            [DeviceMatrix::sized(row_blocks, k_tiles, 1088), DeviceMatrix::sized(6, k_tiles, 4096)];
        let mut next = 0;
        for (matrix, share) in matrices.iter().zip(shape.shares(card, &matrices, tokens)) {
            let block_tiles =
                matrix.row_blocks.div_ceil(shape.row_blocks) * tokens.div_ceil(shape.tokens);
            let split_tiles = (block_tiles - share.whole_block_tiles) * k_tiles;
            assert!(share.blocks > 0 && share.blocks * share.stream_k_tiles >= split_tiles);
            assert_eq!(share.first_block, next);
            next += share.blocks;
        }
        assert!(next * shape.cluster_blocks <= card.multiprocessors, "{shape:?} on {card:?}");
    }

    #[test]
    fn shares_cover_every_tile_and_stay_within_the_card() {
        let cards = [("86", 20), ("89", 128), ("90a", 114), ("90a", 132), ("120a", 170)];
        let sizes = [(1, 1, 1), (320, 136, 9), (2176, 40, 33), (15_520, 40, 4096), (10, 136, 700)];
        for (sm, multiprocessors) in cards {
            let card = Card::portable(sm, multiprocessors, 99 << 10);
            let operands = [Operands::Int8, Operands::Fp8, Operands::Fp4 { terms: 2 }];
            let tables = operands.into_iter().flat_map(|it| QuantisedShapes::of(it, &card));
            for shape in tables.flat_map(|table| table.shapes).chain(bf16_shapes(&card)) {
                for (row_blocks, k_tiles, tokens) in sizes {
                    check_shares(&card, shape, row_blocks, k_tiles, tokens);
                }
            }
        }
    }

    #[test]
    fn a_larger_card_takes_smaller_block_tiles_until_there_is_work_enough() {
        let tile_tokens = |multiprocessors, tokens| {
            let card = Card::portable("120a", multiprocessors, 99 << 10);
            let index = FP4_SHAPES.choose(&card, &[DeviceMatrix::sized(320, 136, 1152)], tokens);
            FP4_SHAPES.shapes[index].tokens
        };
        let by_card = [36, 84, 170].map(|multiprocessors| tile_tokens(multiprocessors, 128));
        assert_eq!(by_card, [128, 64, 32]);
        assert_eq!([20, 2048].map(|tokens| tile_tokens(170, tokens)), [32, 128]);
    }
}
