//! Keeps recurrent state at the positions where later prompts are likely to resume.

use ninfer_program::{PAGE_TOKENS, Stored};

use super::{CacheCopy, CacheHit, DEVICE, HOST, PrefixCache, SlotState};

/// Why a snapshot was taken. Of two reasons for the same one, the later in this list counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SnapshotPurpose {
    /// A reply of this many tokens ends there. It serves the next turn only if the template leaves
    /// the reply as it was written.
    Reply(usize),
    /// A conversation's history ends there, so it serves the next turn in any case.
    History,
    /// Other conversations are expected to share what comes before.
    Shared,
    /// Other conversations have been seen to share it.
    Fork,
}

/// Recurrent state after `end` tokens, the last of which is in `page`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Snapshot {
    pub(super) page: u32,
    pub(super) end: usize,
    pub(super) slot: u32,
    /// The entries of its journal that belong to those tokens.
    pub(super) accepted: usize,
    pub(super) purpose: SnapshotPurpose,
    /// When a sequence last took it, or resumed from it.
    pub(super) used: u64,
    /// When a sequence's tokens last led through it. Those of one conversation have the same time.
    pub(super) visited: u64,
}

impl Snapshot {
    fn lies_in(&self, block_table: &[u32]) -> bool {
        block_table.get((self.end - 1) / PAGE_TOKENS) == Some(&self.page)
    }
}

impl PrefixCache {
    /// Orders a copy of a sequence's state after `end` tokens, unless it is kept already or every slot
    /// is in use.
    pub(crate) fn add_snapshot(
        &mut self,
        block_table: &[u32],
        end: usize,
        state: SlotState,
        purpose: SnapshotPurpose,
    ) {
        let page = block_table[(end - 1) / PAGE_TOKENS];
        let now = self.visit_snapshots(block_table, end);
        if let Some(kept) = self.snapshots.iter_mut().find(|s| (s.page, s.end) == (page, end)) {
            kept.purpose = kept.purpose.max(purpose);
            kept.used = now;
            return;
        }
        let accepted = state.accepted;
        let coming = Snapshot { page, end, slot: 0, accepted, purpose, used: now, visited: now };
        if let Some(slot) = self.take_slot(Some(coming), None) {
            self.snapshots.push(Snapshot { slot, ..coming });
            self.copies.push(CacheCopy::State { from: state.slot, to: slot });
        }
    }

    /// Gives a slot to a sequence that starts from a hit, and orders the hit's snapshot copied to it.
    pub(super) fn claim_state(&mut self, hit: &CacheHit) -> SlotState {
        let now = self.visit_snapshots(&hit.block_table, hit.tokens);
        let source =
            self.snapshots.iter_mut().find(|s| s.end == hit.tokens && s.lies_in(&hit.block_table));
        let mut accepted = 0;
        let mut source_slot = None;
        if let Some(source) = source {
            source.used = now;
            accepted = source.accepted;
            source_slot = Some(source.slot);
        }
        let slot =
            self.take_slot(None, source_slot).expect("there is a slot for each running sequence");
        match source_slot.filter(|&source| source != slot) {
            Some(source) if self.slot_tier(source) == HOST => {
                self.order_swap(Stored::Slot, source, slot);
            }
            Some(source) => self.copies.push(CacheCopy::State { from: source, to: slot }),
            None => {}
        }
        SlotState { slot, accepted }
    }

    /// See [`release`](Self::release).
    pub(super) fn release_state(
        &mut self,
        block_table: &[u32],
        state: SlotState,
        end: usize,
        stable_tokens: usize,
        snapshot_slack: usize,
    ) {
        let SlotState { slot, accepted } = state;
        let now = self.visit_snapshots(block_table, end);
        let covered =
            self.snapshots.iter().any(|s| s.lies_in(block_table) && s.end + snapshot_slack >= end);
        if !self.recurrent || end == 0 || covered {
            self.tiers[DEVICE].empty_slots.push(slot);
            return;
        }
        // With no snapshot where its history ends, this is the best that the conversation has.
        let has_history = (self.snapshots.iter()).any(|s| {
            s.visited == now && s.end >= stable_tokens && s.purpose >= SnapshotPurpose::History
        });
        let purpose = if has_history {
            SnapshotPurpose::Reply(end - stable_tokens)
        } else {
            SnapshotPurpose::History
        };
        let page = block_table[(end - 1) / PAGE_TOKENS];
        self.snapshots.push(Snapshot {
            page,
            end,
            slot,
            accepted,
            purpose,
            used: now,
            visited: now,
        });
    }

    pub(super) fn drop_snapshots(&mut self, page: u32, after: usize) {
        let dropped = self.snapshots.extract_if(.., |s| s.page == page && s.end > after);
        for Snapshot { slot, .. } in dropped.collect::<Vec<_>>() {
            self.tiers[self.slot_tier(slot)].empty_slots.push(slot);
        }
    }

    /// Marks the snapshots among a sequence's first `end` tokens as one conversation's, by giving
    /// them the same time, which it returns.
    fn visit_snapshots(&mut self, block_table: &[u32], end: usize) -> u64 {
        let now = self.tick();
        for index in 0..self.snapshots.len() {
            let snapshot = &self.snapshots[index];
            if snapshot.end <= end && self.follows_same_tokens(snapshot, block_table) {
                self.snapshots[index].visited = now;
            }
        }
        now
    }

    /// Sequences that run one prompt side by side have pages of their own, yet are one conversation.
    /// So where the pages differ, their tokens are compared.
    fn follows_same_tokens(&self, snapshot: &Snapshot, block_table: &[u32]) -> bool {
        let theirs = std::iter::successors(Some(snapshot.page), |&page| self.page(page).parent);
        let ours =
            block_table[..snapshot.end.div_ceil(PAGE_TOKENS)].iter().copied().enumerate().rev();
        let mut apart = theirs.zip(ours).take_while(|&(theirs, (_, ours))| theirs != ours);
        apart.all(|(theirs, (index, ours))| {
            let theirs = self.page(theirs);
            let ours = self.page(ours);
            let length = PAGE_TOKENS.min(snapshot.end - index * PAGE_TOKENS);
            theirs.scope == ours.scope && theirs.tokens[..length] == ours.tokens[..length]
        })
    }
}
