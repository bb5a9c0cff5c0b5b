//! How much of a card, and of pinned memory, the process may take.

mod pinning;

pub(crate) use pinning::{PinGrant, PinLedger};

/// What a context takes of a card that holds `resident_threads` at once, if it cannot be measured.
pub(crate) fn estimated_context_bytes(resident_threads: u32) -> u64 {
    (32 << 20) + 2304 * u64::from(resident_threads)
}
