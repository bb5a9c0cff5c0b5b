//! How much a plan may take of memories that it fills to the brim.

use crate::machine::Device;

/// Left free on a card without a cap, unless that is over a sixteenth of it. It is small, since the back
/// end has already left the desktop its room.
const CARD_MARGIN_BYTES: u64 = 256 << 20;
/// Left to the system and the rest of this process, unless that is over a quarter of what is free.
const HOST_MARGIN_BYTES: u64 = 2 << 30;

pub(crate) fn of_device(&Device { free_bytes, is_capped, .. }: &Device) -> u64 {
    free_bytes - if is_capped { 0 } else { CARD_MARGIN_BYTES.min(free_bytes / 16) }
}

pub(crate) fn of_host(free_bytes: u64) -> u64 {
    free_bytes - HOST_MARGIN_BYTES.min(free_bytes / 4)
}
