//! Which kernel takes a number of tokens, and how a card's blocks share the work.

use super::layout::{Packed, TILE_COLS, TILE_ROWS};
use super::operands::Operands;
use crate::launch::Card;

/// A kernel that works on patches of rows by tokens, with a block on each multiprocessor.
#[derive(Debug)]
pub(super) struct PatchShape {
    /// Its translation unit and entry point.
    pub(super) name: &'static str,
    pub(super) tokens: u32,
    pub(super) strips: u32,
    pub(super) threads: u32,
    /// The shortest part of a patch that is worth adding to the others, in tiles.
    least_tiles: u32,
}

const fn shape(name: &'static str, [tokens, strips, threads, least_tiles]: [u32; 4]) -> PatchShape {
    PatchShape { name, tokens, strips, threads, least_tiles }
}

const WGMMA_SHAPES: [PatchShape; 5] = [
    shape("linear_wgmma_8", [8, 16, 576, 4]),
    shape("linear_wgmma_16", [16, 16, 576, 4]),
    shape("linear_wgmma_32", [32, 16, 576, 4]),
    shape("linear_wgmma_64", [64, 16, 576, 4]),
    shape("linear_wgmma_128", [128, 16, 384, 8]),
];
const MMA_SHAPES: [PatchShape; 3] = [
    shape("linear_mma_16", [16, 8, 256, 4]),
    shape("linear_mma_32", [32, 8, 256, 4]),
    shape("linear_mma_64", [64, 8, 256, 4]),
];

/// The kernels that multiply in FP8 or in FP4.
pub(super) struct QuantisedShapes {
    /// The entry point of quantise.cu.
    pub(super) quantise: &'static str,
    /// With fewer, bf16 already keeps up with the memory.
    pub(super) least_tokens: u32,
    pub(super) shapes: &'static [PatchShape],
}

const FP8_SHAPES: QuantisedShapes = QuantisedShapes {
    quantise: "linear_quantise_fp8",
    least_tokens: 33,
    shapes: &[shape("linear_fp8_64", [64, 8, 256, 4]), shape("linear_fp8_128", [128, 8, 256, 8])],
};
const FP4_SHAPES: QuantisedShapes = QuantisedShapes {
    quantise: "linear_quantise_fp4",
    least_tokens: 17,
    shapes: &[
        shape("linear_fp4_32", [32, 16, 384, 4]),
        shape("linear_fp4_64", [64, 16, 384, 8]),
        shape("linear_fp4_128", [128, 16, 384, 8]),
    ],
};

impl QuantisedShapes {
    pub(super) fn of(operands: Operands) -> &'static Self {
        if operands == Operands::Fp8 { &FP8_SHAPES } else { &FP4_SHAPES }
    }

    pub(super) fn holding(&self, tokens: usize) -> usize {
        holding(self.shapes, tokens)
    }

    /// The index of the shape that holds `tokens`, or of a smaller one if the card is so large that
    /// it would cut each patch into many parts, which one block must then add up.
    pub(super) fn choose(&self, card: &Card, matrices: &[Packed], tokens: u32) -> usize {
        let suits = |shape: &PatchShape| {
            let patches: u32 = matrices.iter().map(|matrix| shape.patches(matrix, tokens)).sum();
            let parts = matrices[0].strip_tiles / shape.least_tiles;
            parts.min(card.multiprocessors / patches) <= MOST_PARTS
        };
        self.shapes[..=self.holding(tokens as usize)].iter().rposition(suits).unwrap_or(0)
    }
}

/// Of a patch, before a smaller shape is preferred.
const MOST_PARTS: u32 = 3;

pub(super) const FEW_WARPS: u32 = 16;
/// One mma's columns.
const FEW_TOKENS: u32 = 8;

/// A segment's share of a grid: the end of `Segment` in products.cuh.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(super) struct Share {
    pub(super) first_block: u32,
    pub(super) blocks: u32,
    whole_patches: u32,
    block_tiles: u32,
}

pub(super) fn patch_shapes(card: &Card) -> &'static [PatchShape] {
    if card.capabilities.wgmma { &WGMMA_SHAPES } else { &MMA_SHAPES }
}

pub(super) fn choose(card: &Card, tokens: usize) -> usize {
    holding(patch_shapes(card), tokens)
}

/// The index of the first shape that holds `tokens`, or of the last.
fn holding(shapes: &[PatchShape], tokens: usize) -> usize {
    shapes.iter().position(|shape| shape.tokens as usize >= tokens).unwrap_or(shapes.len() - 1)
}

/// A launch of few.cu.
pub(super) struct Few {
    pub(super) shares: Vec<Share>,
    pub(super) shared_bytes: u32,
    pub(super) ring_bytes: u32,
    /// There is one token and the rings hold the matrices whole, so one.cu is the faster.
    pub(super) is_small: bool,
}

/// How few.cu takes the matrices, unless the tokens are too many for it.
pub(super) fn few(card: &Card, matrices: &[Packed], tokens: u32) -> Option<Few> {
    let costs = matrices.iter().map(|matrix| u64::from(matrix.strips * matrix.tile_bytes));
    let blocks = apportion(card.multiprocessors, &costs.collect::<Vec<_>>());
    let share = |(matrix, blocks): (&Packed, u32)| Share {
        blocks: blocks.min(matrix.strips),
        ..Share::default()
    };
    let shares = in_turn(matrices.iter().zip(blocks).map(share));
    let strips = matrices.iter().zip(&shares).map(|(all, share)| all.strips.div_ceil(share.blocks));
    let sums = (strips.max()? + FEW_WARPS) * TILE_ROWS as u32;
    let input = 2 * TILE_COLS as u32 * matrices[0].strip_tiles + 16;
    let bytes = tokens.saturating_mul(input + 4 * (FEW_WARPS + sums));
    // With bulk copies the tiles pass through a ring, of at least two rounds.
    let widest = matrices.iter().map(|matrix| matrix.tile_bytes).max()?;
    let least_ring =
        if card.capabilities.tma_decode { 2 * (FEW_WARPS - 1) * widest + 1024 } else { 0 };
    // Taking over half of a multiprocessor keeps two blocks from landing on one, where they would
    // finish long after the rest. Small kernels still fit beside it.
    let usual = bytes.saturating_add(card.shared_bytes * 3 / 5).min(card.shared_bytes);
    let shared_bytes = bytes.saturating_add(least_ring).max(usual);
    let ring_bytes = (shared_bytes - bytes) / 128 * 128;
    let held = |(matrix, share): (&Packed, &Share)| {
        let tiles = u64::from(matrix.strips.div_ceil(share.blocks)) * u64::from(matrix.strip_tiles);
        tiles * u64::from(matrix.tile_bytes) <= u64::from(ring_bytes)
    };
    let is_small = tokens == 1 && matrices.iter().zip(&shares).all(held);
    (tokens <= FEW_TOKENS && shared_bytes <= card.shared_bytes).then_some(Few {
        shares,
        shared_bytes,
        ring_bytes,
        is_small,
    })
}

impl PatchShape {
    /// Room for the two parts of patches that each block may leave for others.
    pub(super) fn part_bytes(&self, card: &Card) -> usize {
        2 * 4 * TILE_ROWS * (card.multiprocessors * self.strips * self.tokens) as usize
    }

    fn patches(&self, matrix: &Packed, tokens: u32) -> u32 {
        matrix.strips.div_ceil(self.strips) * tokens.div_ceil(self.tokens)
    }

    /// Shares for a patch kernel, as schedule.cuh reads them.
    pub(super) fn shares(&self, card: &Card, matrices: &[Packed], tokens: u32) -> Vec<Share> {
        let patches = |matrix: &Packed| self.patches(matrix, tokens);
        // A tile takes about as long to multiply by one token as 32 of its bytes take to read.
        let cost = |matrix: &Packed| {
            u64::from(patches(matrix)) * u64::from(matrix.tile_bytes.max(32 * self.tokens))
        };
        let blocks =
            apportion(card.multiprocessors, &matrices.iter().map(cost).collect::<Vec<_>>());
        let share = |(matrix, blocks)| self.share(patches(matrix), matrix.strip_tiles, blocks);
        in_turn(matrices.iter().zip(blocks).map(share))
    }

    fn share(&self, patches: u32, depth: u32, blocks: u32) -> Share {
        let rounds = patches.div_ceil(blocks);
        // Adding up parts costs about as much as the shortest part.
        let split_tiles = (patches * depth).div_ceil(blocks) + self.least_tiles / 2;
        if 50 * rounds * depth <= 51 * split_tiles || depth <= self.least_tiles {
            let blocks = blocks.min(patches);
            return Share { blocks, whole_patches: patches, ..Share::default() };
        }
        // With few rounds, the last whole one is cut too, so that a patch has few parts. With
        // many, blocks that stay in step share more of what they read.
        let whole_rounds = if rounds > 3 { rounds - 1 } else { rounds.saturating_sub(2) };
        let whole_patches = whole_rounds * blocks;
        let tiles = (patches - whole_patches) * depth;
        let block_tiles = tiles.div_ceil(blocks).max(self.least_tiles);
        let blocks = if whole_patches > 0 { blocks } else { tiles.div_ceil(block_tiles) };
        Share { first_block: 0, blocks, whole_patches, block_tiles }
    }
}

/// Divides blocks in proportion to costs. Rounding falls on the largest, which feels it least.
fn apportion(blocks: u32, costs: &[u64]) -> Vec<u32> {
    let total: u64 = costs.iter().sum();
    let largest = (0..costs.len()).max_by_key(|&index| costs[index]).unwrap_or(0);
    let mut counts: Vec<u32> =
        costs.iter().map(|cost| (cost * u64::from(blocks)).div_ceil(total) as u32).collect();
    let excess = counts.iter().sum::<u32>() - blocks;
    counts[largest] = counts[largest].saturating_sub(excess).max(1);
    counts
}

fn in_turn(shares: impl Iterator<Item = Share>) -> Vec<Share> {
    let place = |next: &mut u32, share: Share| {
        *next += share.blocks;
        Some(Share { first_block: *next - share.blocks, ..share })
    };
    shares.scan(0, place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix(strips: u32, strip_tiles: u32, tile_bytes: u32) -> Packed {
        Packed { strips, strip_tiles, tile_bytes, ..Packed::default() }
    }

    #[test]
    fn shares_cover_every_tile_and_stay_within_the_card() {
        for (sm, multiprocessors) in
            [("86", 20), ("89", 128), ("90a", 114), ("90a", 132), ("120a", 170)]
        {
            let card = Card::portable(sm, multiprocessors, 99 << 10);
            for shape in
                [patch_shapes(&card), FP8_SHAPES.shapes, FP4_SHAPES.shapes].into_iter().flatten()
            {
                for (strips, depth, tokens) in
                    [(1, 1, 1), (320, 136, 9), (2176, 40, 33), (15_520, 40, 4096), (10, 136, 700)]
                {
                    let matrices = [matrix(strips, depth, 1088), matrix(6, depth, 4096)];
                    let mut next = 0;
                    for (matrix, share) in
                        matrices.iter().zip(shape.shares(&card, &matrices, tokens))
                    {
                        let patches =
                            matrix.strips.div_ceil(shape.strips) * tokens.div_ceil(shape.tokens);
                        let split = (patches - share.whole_patches) * depth;
                        assert!(share.blocks > 0 && share.blocks * share.block_tiles >= split);
                        assert_eq!(share.first_block, next);
                        next += share.blocks;
                    }
                    assert!(next <= multiprocessors, "{shape:?} on {card:?}");
                }
            }
        }
    }

    #[test]
    fn a_larger_card_takes_smaller_patches_until_there_is_work_enough() {
        let height = |multiprocessors, tokens| {
            let card = Card::portable("120a", multiprocessors, 99 << 10);
            FP4_SHAPES.shapes[FP4_SHAPES.choose(&card, &[matrix(320, 136, 1152)], tokens)].tokens
        };
        assert_eq!(
            [36, 84, 170].map(|multiprocessors| height(multiprocessors, 128)),
            [128, 64, 32]
        );
        assert_eq!([20, 2048].map(|tokens| height(170, tokens)), [32, 128]);
    }

    #[test]
    fn one_kernel_takes_a_decode_step_of_the_widest_layer() {
        let card = Card::portable("86", 82, 99 << 10);
        assert!(few(&card, &[matrix(320, 136, 1088)], 2).is_some());
        assert!(few(&card, &[matrix(320, 136, 1088)], 3).is_none());
        assert!(few(&card, &[matrix(320, 4, 1088)], 9).is_none());
    }

    #[test]
    fn the_35bs_projections_are_small_for_one_token_and_the_27bs_are_not() {
        let card = Card::portable("90a", 132, 227 << 10);
        let is_small = |strips, tiles, tokens| {
            few(&card, &[matrix(strips, tiles, 1088)], tokens).unwrap().is_small
        };
        assert!(is_small(768, 16, 1) && is_small(128, 32, 1));
        assert!(!is_small(768, 16, 2) && !is_small(320, 48, 1));
    }
}
