//! Which kernels a step takes, and how they share out the card.

use super::parameters::Banks;
use crate::launch::{Card, Launch};
use crate::matmul::TILE_COLS;

/// Up to here, one kernel makes the norm and the logits. It reads the router once per eight tokens.
pub(super) const FUSED_ROUTER_TOKENS: u32 = 128;
/// `Ring::most_stages` and `Ring::header_bytes`.
const MOST_STAGES: u32 = 8;
const RING_HEADER_BYTES: u32 = 1024;
/// As few.cu has them.
const STRIP_WARPS: u32 = 4;
const MOST_DOWN_WARPS: u32 = 16;
/// Of a block of `experts_inner`: more would leave `experts_down` no registers beside it.
const MOST_STRIPS: u32 = 5;
/// One token's inputs to one tile.
const INPUT_BYTES: u32 = 2 * TILE_COLS as u32;

/// Whether choices share experts so seldom that sorting them would cost more than it saves.
pub(super) fn is_few(tokens: u32, chosen: u32, experts: u32) -> bool {
    tokens <= 2 || tokens <= 16 && 2 * tokens * chosen <= experts
}

fn largest_tile(banks: &Banks) -> u32 {
    banks[0].weights.tile_bytes.max(banks[1].weights.tile_bytes)
}

/// The shared memory for each of a block's `warps` in few.cu, where `sharers` of them divide a
/// strip: all of a routed expert's tiles at once if they fit.
fn warp_buffer_bytes(card: &Card, banks: &Banks, warps: u32, sharers: u32) -> u32 {
    let routed = banks[0].weights;
    let wanted = routed.strip_tiles.div_ceil(sharers) * (routed.tile_bytes + INPUT_BYTES);
    let room = (card.shared_bytes * 3 / 4 / warps).min(10 << 10);
    wanted.min(room).max(largest_tile(banks) + INPUT_BYTES).next_multiple_of(128)
}

/// The launch of `experts_inner` for tokens that each use `used` experts, and a warp's buffer.
pub(super) fn inner(card: &Card, banks: &Banks, used: u32, tokens: u32) -> (Launch, u32) {
    let strips = banks[0].strips.max(banks[1].strips);
    // One block for each multiprocessor spreads the work best.
    let fits = |run: &u32| strips.div_ceil(*run) * used * tokens <= card.multiprocessors;
    let run =
        (1..=MOST_STRIPS).find(fits).filter(|_| card.capabilities.coresident_decode).unwrap_or(1);
    let warps = run * STRIP_WARPS;
    let buffer_bytes = warp_buffer_bytes(card, banks, warps, STRIP_WARPS);
    let launch = Launch::new([strips.div_ceil(run), used, tokens], 32 * warps);
    (launch.shared(warps * buffer_bytes), buffer_bytes)
}

/// The same for `experts_down`.
pub(super) fn down(card: &Card, banks: &Banks, used: u32, tokens: u32) -> (Launch, u32) {
    let (strips, warps) = (banks[0].strips, used.min(MOST_DOWN_WARPS));
    let buffer_bytes = warp_buffer_bytes(card, banks, warps, 1);
    // A kernel that starts early crowds onto whichever multiprocessors have room. Idle blocks leave
    // the next one the same room on each.
    let overlaps = card.capabilities.coresident_decode && tokens == 1;
    let blocks = if overlaps { strips.max(card.multiprocessors) } else { strips };
    (Launch::new([blocks, tokens, 1], 32 * warps).shared(warps * buffer_bytes), buffer_bytes)
}

/// The shape of a block of grouped.cu.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grouped {
    strips: u32,
    pub(super) group_tokens: u32,
}

impl Grouped {
    /// The kernel's `block_strips` and `most_tokens`. A small step leaves room for more stages.
    pub(super) fn new(card: &Card, tokens: u32) -> Self {
        let (strips, most_tokens) = if card.capabilities.wgmma { (16, 96) } else { (8, 64) };
        Self { strips, group_tokens: tokens.clamp(1, most_tokens).next_multiple_of(16) }
    }

    pub(super) fn threads(self) -> u32 {
        32 * (self.strips + 4)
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
        banks[0].strips = 40;
        for (sm, shared_bytes) in [("86", 99 << 10), ("90a", 227 << 10)] {
            let card = Card::portable(sm, 80, shared_bytes);
            let grouped = Grouped::new(&card, 4096);
            assert!(grouped.stages(&card, &banks) >= 2);
            assert!(grouped.shared_bytes(&card, &banks) <= shared_bytes);
            for (launch, _) in [inner(&card, &banks, 9, 1), down(&card, &banks, 33, 1)] {
                assert!(launch.shared + 4096 <= shared_bytes);
            }
        }
    }
}
