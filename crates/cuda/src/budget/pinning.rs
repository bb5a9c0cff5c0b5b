//! How much host memory may be pinned.
//!
//! Under Windows and WSL, one pin that fails is reported to make later ones fail, and even
//! allocations on the card. So there the limit is never found by trying.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::{GIB, MIB};
use crate::driver::{MemoryManager, SystemBudget};

/// WSL refuses at 500 MB on some machines, whatever its budget says. The rest is for staging buffers.
const WSL_BYTES: u64 = 384 * MIB;
/// Beside a full card, Windows refuses single pins from about 1.5 GiB.
const WINDOWS_PIECE_BYTES: u64 = GIB;

/// Whether the system can spare `bytes` beside those that are `pinned` already.
fn can_spare(
    manager: MemoryManager,
    budget: Option<SystemBudget>,
    pinned: u64,
    bytes: u64,
) -> bool {
    // The driver needs some of the budget for itself.
    let in_budget = budget.is_none_or(|SystemBudget { limit, used }| {
        used.max(pinned).saturating_add(bytes) <= limit.saturating_sub((limit / 8).max(GIB))
    });
    match (manager, budget) {
        (MemoryManager::Driver, _) => true,
        (MemoryManager::Windows, Some(_)) => in_budget && bytes <= WINDOWS_PIECE_BYTES,
        _ => in_budget && pinned.saturating_add(bytes) <= WSL_BYTES,
    }
}

/// Counts the pinned memory that the process can do without: host weights and swap space.
pub(super) struct PinLedger {
    manager: MemoryManager,
    /// The user's own limit, which replaces ours.
    limit: Option<u64>,
    pinned: AtomicU64,
    has_failed: AtomicBool,
}

impl PinLedger {
    pub(super) fn new(manager: MemoryManager, limit: Option<u64>) -> Self {
        Self { manager, limit, pinned: AtomicU64::new(0), has_failed: AtomicBool::new(false) }
    }

    pub(super) fn pinned_bytes(&self) -> u64 {
        self.pinned.load(Relaxed)
    }

    pub(super) fn request(
        self: &Arc<Self>,
        bytes: u64,
        budget: Option<SystemBudget>,
    ) -> Option<PinGrant> {
        if self.manager.pages() && self.has_failed.load(Relaxed) {
            return None;
        }
        let add = |pinned: u64| {
            pinned.checked_add(bytes).filter(|&all| match self.limit {
                Some(limit) => all <= limit,
                None => can_spare(self.manager, budget, pinned, bytes),
            })
        };
        self.pinned.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(PinGrant { ledger: self.clone(), bytes })
    }
}

/// Leave to pin some bytes. They count against the limit until it is dropped.
pub(crate) struct PinGrant {
    ledger: Arc<PinLedger>,
    bytes: u64,
}

impl PinGrant {
    /// Reports that the driver would not pin the bytes after all.
    pub(crate) fn refused(self) {
        tracing::debug!("the driver would not pin {} MiB", self.bytes / MIB);
        self.ledger.has_failed.store(true, Relaxed);
    }
}

impl Drop for PinGrant {
    fn drop(&mut self) {
        self.ledger.pinned.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::MemoryManager::{Driver, Windows, Wsl};
    use super::*;

    #[test]
    fn each_system_has_its_own_limit() {
        for (manager, budget, pinned, bytes, expected) in [
            (Driver, None, 100_000, 100_000, true),
            (Windows, Some((16_000, 13_000)), 0, 1000, true),
            (Windows, Some((16_000, 13_001)), 0, 1000, false),
            (Windows, Some((16_000, 0)), 13_001, 1000, false),
            (Windows, Some((16_000, 0)), 0, 8192, false),
            (Windows, None, 0, 400, false),
            (Wsl, Some((16_000, 0)), 184, 200, true),
            (Wsl, Some((16_000, 0)), 185, 200, false),
            (Wsl, Some((16_000, 15_000)), 0, 200, false),
        ] {
            let budget =
                budget.map(|(limit, used)| SystemBudget { limit: limit * MIB, used: used * MIB });
            let found = can_spare(manager, budget, pinned * MIB, bytes * MIB);
            assert_eq!(found, expected, "{manager:?} {budget:?} {pinned} {bytes}");
        }
    }

    #[test]
    fn the_users_limit_replaces_ours_and_a_dropped_grant_counts_no_more() {
        let ledger = Arc::new(PinLedger::new(Wsl, Some(3 * GIB)));
        let first = ledger.request(2 * GIB, None).unwrap();
        assert!(ledger.request(2 * GIB, None).is_none());
        drop(first);
        assert!(ledger.request(2 * GIB, None).is_some());
    }

    #[test]
    fn a_refusal_ends_pinning_only_where_it_may_be_sticky() {
        for (manager, goes_on) in [(Driver, true), (Windows, false), (Wsl, false)] {
            let ledger = Arc::new(PinLedger::new(manager, None));
            ledger.request(MIB, None).unwrap().refused();
            assert_eq!(ledger.request(1, None).is_some(), goes_on);
        }
    }
}
