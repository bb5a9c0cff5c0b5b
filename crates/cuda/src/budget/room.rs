//! How much more of a card the process can take without starving the desktop or being paged out.

use super::{GIB, MIB};
use crate::driver::{MemoryManager, SystemBudget};

/// Kept clear where an overfull card is paged, since the budget moves with other programs.
const PAGING_MARGIN_BYTES: u64 = 256 * MIB;

/// What to leave free on a card of `memory` bytes, beyond what other programs hold already.
pub(super) fn headroom_bytes(manager: MemoryManager, has_display: bool, memory: u64) -> u64 {
    if has_display {
        // Enough for a browser to open later.
        (memory / 12).clamp(GIB / 2, GIB)
    } else if manager.pages() {
        PAGING_MARGIN_BYTES
    } else {
        0
    }
}

/// What each authority says is free.
#[derive(Clone, Copy, Debug)]
pub(super) struct FreeReadings {
    /// By `cuMemGetInfo`. Under Windows it may count other programs' memory as free.
    pub(super) driver: u64,
    /// By NVML, which does not.
    pub(super) card: Option<u64>,
    pub(super) budget: Option<SystemBudget>,
}

impl FreeReadings {
    pub(super) fn room(&self, headroom: u64) -> u64 {
        // The driver's figure and the budget leave out a share for the desktop already, so the
        // headroom comes off the card's true figure alone.
        let on_card = self.card.unwrap_or(self.driver).saturating_sub(headroom);
        let in_budget = self.budget.map_or(u64::MAX, |budget| {
            budget.limit.saturating_sub(budget.used).saturating_sub(PAGING_MARGIN_BYTES)
        });
        self.driver.min(on_card).min(in_budget)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_display_or_paging_needs_headroom() {
        let mib = |manager, display, gib| headroom_bytes(manager, display, gib * GIB) / MIB;
        assert_eq!(mib(MemoryManager::Driver, false, 24), 0);
        assert_eq!(mib(MemoryManager::Wsl, false, 24), 256);
        let sizes = [4, 8, 12, 32];
        assert_eq!(sizes.map(|gib| mib(MemoryManager::Driver, true, gib)), [512, 682, 1024, 1024]);
    }

    #[test]
    fn the_tightest_authority_decides() {
        for (driver, card, budget, expected) in [
            (11_000, None, None, 10_000),
            // A game holds half of the card.
            (11_000, Some(6000), Some((11_500, 200)), 5000),
            (11_000, Some(11_800), Some((9000, 200)), 8544),
            (10_000, Some(11_800), None, 10_000),
            (11_000, Some(11_800), Some((9000, 9500)), 0),
            (500, None, None, 0),
        ] {
            let readings = FreeReadings {
                driver: driver * MIB,
                card: card.map(|mib| mib * MIB),
                budget: budget
                    .map(|(limit, used)| SystemBudget { limit: limit * MIB, used: used * MIB }),
            };
            assert_eq!(readings.room(1000 * MIB), expected * MIB, "{readings:?}");
        }
    }
}
