//! Which kernels a step takes, and how they share out the card.

use super::parameters::Banks;
use crate::launch::Card;
use crate::matmul::TILE_COLS;

/// Up to here, one kernel makes the norm and the logits. It reads the router once per eight tokens.
pub(super) const FUSED_ROUTER_TOKENS: u32 = 128;
/// `Ring::most_stages` and `Ring::header_bytes`.
const MOST_STAGES: u32 = 8;
const RING_HEADER_BYTES: u32 = 1024;
/// One token's inputs to one tile.
const INPUT_BYTES: u32 = 2 * TILE_COLS as u32;

/// Whether choices share experts so seldom that sorting them would cost more than it saves.
pub(super) fn is_few(tokens: u32, chosen: u32, experts: u32) -> bool {
    tokens <= 2 || tokens <= 8 && 4 * tokens * chosen <= experts
}

fn largest_tile(banks: &Banks) -> u32 {
    banks[0].weights.tile_bytes.max(banks[1].weights.tile_bytes)
}

/// The shared memory for each of a block's `warps` in few.cu, where `sharers` of them divide a
/// strip: all of a routed expert's tiles at once if they fit.
pub(super) fn warp_buffer_bytes(card: &Card, banks: &Banks, warps: u32, sharers: u32) -> u32 {
    let routed = banks[0].weights;
    let wanted = routed.strip_tiles.div_ceil(sharers) * (routed.tile_bytes + INPUT_BYTES);
    let room = (card.shared_bytes / 3 / warps).min(8 << 10) / 16 * 16;
    wanted.min(room).max(largest_tile(banks) + INPUT_BYTES)
}

/// The shape of a block of grouped.cu.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grouped {
    strips: u32,
    pub(super) group_tokens: u32,
}

impl Grouped {
    pub(super) const THREADS: u32 = 384;

    /// The kernel's `block_strips` and `most_tokens`. A small step leaves room for more stages.
    pub(super) fn new(card: &Card, tokens: u32) -> Self {
        let (strips, most_tokens) = if card.sm == 90 { (16, 128) } else { (8, 64) };
        Self { strips, group_tokens: tokens.clamp(1, most_tokens).next_multiple_of(16) }
    }

    pub(super) fn stage_bytes(self, banks: &Banks) -> u32 {
        self.group_tokens * INPUT_BYTES + self.strips * largest_tile(banks)
    }

    pub(super) fn stages(self, card: &Card, banks: &Banks) -> u32 {
        ((card.shared_bytes - RING_HEADER_BYTES) / self.stage_bytes(banks)).min(MOST_STAGES)
    }

    pub(super) fn shared_bytes(self, card: &Card, banks: &Banks) -> u32 {
        RING_HEADER_BYTES + self.stages(card, banks) * self.stage_bytes(banks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widest_format_fits_every_card() {
        let mut banks = Banks::default();
        (banks[0].weights.tile_bytes, banks[0].weights.strip_tiles) = (4096, 64);
        for (sm, shared_bytes) in [(86, 99 << 10), (90, 227 << 10)] {
            let card = Card { sm, multiprocessors: 80, shared_bytes };
            let grouped = Grouped::new(&card, 4096);
            assert!(grouped.stages(&card, &banks) >= 2);
            assert!(grouped.shared_bytes(&card, &banks) <= shared_bytes);
            assert!(16 * warp_buffer_bytes(&card, &banks, 16, 1) + 4096 <= shared_bytes);
        }
    }
}
