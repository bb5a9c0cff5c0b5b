//! Keeps recurrent state at the positions where later prompts are likely to resume.

use ninfer_program::{PAGE_TOKENS, Stored};

use super::{Cache, DEVICE, HOST, Hit, State};

/// Why a snapshot was taken. Of two reasons for the same one, the later in this list counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    /// A reply of this many tokens ends there. It serves the next turn only if the template leaves
    /// the reply as it was written.
    Reply(usize),
    /// A conversation's history ends there, so it serves the next turn in any case.
    History,
    /// Other conversations are expected to share what comes before.
    Shared,
    /// They have been seen to.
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
    pub(super) purpose: Purpose,
    /// When a sequence last took it, or resumed from it.
    pub(super) used: u64,
    /// When a sequence's tokens last led through it. Those of one conversation have the same time.
    pub(super) passed: u64,
}

impl Snapshot {
    fn lies_in(&self, pages: &[u32]) -> bool {
        pages.get((self.end - 1) / PAGE_TOKENS) == Some(&self.page)
    }
}

impl Cache {
    /// Where to copy a sequence's state after `end` tokens, unless it is kept already or every slot
    /// is in use.
    pub(crate) fn add_snapshot(
        &mut self,
        pages: &[u32],
        end: usize,
        accepted: usize,
        purpose: Purpose,
    ) -> Option<u32> {
        let page = pages[(end - 1) / PAGE_TOKENS];
        let now = self.pass_through(pages, end);
        if let Some(kept) = self.snapshots.iter_mut().find(|s| (s.page, s.end) == (page, end)) {
            kept.purpose = kept.purpose.max(purpose);
            kept.used = now;
            return None;
        }
        let coming = Snapshot { page, end, slot: 0, accepted, purpose, used: now, passed: now };
        let slot = self.take_slot(Some(coming), None)?;
        self.snapshots.push(Snapshot { slot, ..coming });
        Some(slot)
    }

    /// The state of a sequence that starts from a hit, and the slot on the device that must be
    /// copied to it, if any.
    pub(super) fn claim_state(&mut self, hit: &Hit) -> (State, Option<u32>) {
        let now = self.pass_through(&hit.pages, hit.tokens);
        let source =
            self.snapshots.iter_mut().find(|s| s.end == hit.tokens && s.lies_in(&hit.pages));
        let mut accepted = 0;
        let mut source_slot = None;
        if let Some(source) = source {
            source.used = now;
            accepted = source.accepted;
            source_slot = Some(source.slot);
        }
        let slot =
            self.take_slot(None, source_slot).expect("there is a slot for each open sequence");
        let state = State { slot, accepted };
        match source_slot.filter(|&source| source != slot) {
            Some(source) if self.slot_tier(source) == HOST => {
                self.copy(Stored::Slot, source, slot);
                (state, None)
            }
            source => (state, source),
        }
    }

    /// See [`release`](Self::release).
    pub(super) fn release_state(
        &mut self,
        pages: &[u32],
        state: State,
        end: usize,
        asked: usize,
        near: usize,
    ) {
        let State { slot, accepted } = state;
        let now = self.pass_through(pages, end);
        let covered = self.snapshots.iter().any(|s| s.lies_in(pages) && s.end + near >= end);
        if !self.recurrent || end == 0 || covered {
            self.tiers[DEVICE].empty_slots.push(slot);
            return;
        }
        // With no snapshot where its history ends, this is the best that the conversation has.
        let has_history = (self.snapshots.iter())
            .any(|s| s.passed == now && s.end >= asked && s.purpose >= Purpose::History);
        let purpose = if has_history { Purpose::Reply(end - asked) } else { Purpose::History };
        let page = pages[(end - 1) / PAGE_TOKENS];
        self.snapshots.push(Snapshot {
            page,
            end,
            slot,
            accepted,
            purpose,
            used: now,
            passed: now,
        });
    }

    pub(super) fn drop_snapshots(&mut self, page: u32, after: usize) {
        let dropped = self.snapshots.extract_if(.., |s| s.page == page && s.end > after);
        for Snapshot { slot, .. } in dropped.collect::<Vec<_>>() {
            self.tiers[self.slot_tier(slot)].empty_slots.push(slot);
        }
    }

    /// Makes the snapshots among a sequence's first `end` tokens its conversation's, and returns the
    /// time that they now have.
    fn pass_through(&mut self, pages: &[u32], end: usize) -> u64 {
        let now = self.tick();
        for index in 0..self.snapshots.len() {
            let snapshot = &self.snapshots[index];
            if snapshot.end <= end && self.follows_same_tokens(snapshot, pages) {
                self.snapshots[index].passed = now;
            }
        }
        now
    }

    /// Sequences that run one prompt side by side have pages of their own, yet are one conversation.
    /// So where the pages differ, their tokens are compared.
    fn follows_same_tokens(&self, snapshot: &Snapshot, pages: &[u32]) -> bool {
        let theirs = std::iter::successors(Some(snapshot.page), |&page| self.page(page).parent);
        let ours = pages[..snapshot.end.div_ceil(PAGE_TOKENS)].iter().copied().enumerate().rev();
        let mut apart = theirs.zip(ours).take_while(|&(theirs, (_, ours))| theirs != ours);
        apart.all(|(theirs, (index, ours))| {
            let [theirs, ours] = [theirs, ours].map(|page| self.page(page));
            let length = PAGE_TOKENS.min(snapshot.end - index * PAGE_TOKENS);
            theirs.realm == ours.realm && theirs.tokens[..length] == ours.tokens[..length]
        })
    }
}
