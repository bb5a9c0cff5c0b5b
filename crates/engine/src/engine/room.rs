//! Shares the pages among sequences: who may start, who is pre-empted, and who goes on.

use ninfer_program::{Direction, PAGE_TOKENS, Stored, SwapSpace};

use super::Engine;
use crate::cache::{Purpose, Realm, State, common_prefix};
use crate::scheduler::Grant;
use crate::sequence::Sequence;
use crate::text::{Key, keys};
use crate::{Error, Prompt};

/// Fewer shared tokens are cheaper to run twice than to wait for or to take a snapshot of.
const WORTH_SHARING: usize = 4 * PAGE_TOKENS;

/// Whether a prompt should start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// There is room for the prompt. No room is set aside for its output.
    Now,
    /// A running sequence is about to cache much of it. Later prompts need not wait.
    AfterSharedPrefix,
    /// There is no room. Later prompts should wait too, or this one could starve.
    Full,
}

/// How full the engine is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Pages that sequences hold.
    pub used_pages: usize,
    /// Pages that are kept only in case a later prompt shares them.
    pub cached_pages: usize,
    /// Slots that sequences hold.
    pub used_slots: usize,
    /// Slots that keep a snapshot.
    pub snapshots: usize,
    /// Cached pages in host memory.
    pub spilled_pages: usize,
    /// Snapshots in host memory.
    pub spilled_snapshots: usize,
    /// How often a sequence has had to give up its pages.
    pub preemptions: u64,
}

impl Engine {
    /// How full the engine is.
    pub fn usage(&self) -> Usage {
        Usage {
            used_pages: self.capacity.pages - self.cache.free_pages(),
            cached_pages: self.cache.idle_pages(),
            used_slots: self.capacity.slots - self.cache.free_slots(),
            snapshots: self.cache.snapshots(),
            spilled_pages: self.cache.spilled().pages,
            spilled_snapshots: self.cache.spilled().slots,
            preemptions: self.preemptions,
        }
    }

    /// Keeps what the device has no room for in host memory, and returns how much of that could be
    /// had; `None` if the back end computes from there anyway. Call it before the first prompt.
    pub fn reserve_swap(&mut self, wanted: SwapSpace) -> Option<SwapSpace> {
        let slots = if self.takes_snapshots { wanted.slots } else { 0 };
        let granted = self.executor.reserve_swap(SwapSpace { slots, ..wanted })?;
        self.cache.add_host(granted);
        // A model that needs no slots is short of none.
        Some(SwapSpace { slots: granted.slots + wanted.slots - slots, ..granted })
    }

    /// Makes the copies that the cache has ordered.
    pub(super) fn transfer(&mut self) -> Result<(), Error> {
        let transfers = self.cache.take_transfers();
        for transfer in
            transfers.iter().filter(|t| (t.stored, t.direction) == (Stored::Page, Direction::In))
        {
            // The page now holds another's text, which the head must not write over.
            self.head
                .iter_mut()
                .for_each(|head| head.orphans.retain(|leg| !leg.pages.contains(&transfer.device)));
        }
        if transfers.is_empty() { Ok(()) } else { Ok(self.executor.swap(&transfers)?) }
    }

    /// Whether a new sequence should start on this prompt.
    pub fn admission(&mut self, prompt: &Prompt<'_>) -> Result<Admission, Error> {
        let context = self.capacity.context;
        let full = self.is_full();
        let realm = self.next_realm(prompt.cache_salt);
        let prefills = |running: &Sequence| {
            let runs = running.slot.is_some() && running.is_busy(context);
            runs && running.realm == realm && running.text.len() >= running.cached + PAGE_TOKENS
        };
        // A full engine is asked at every step, so that must not cost a pass over the prompt.
        if full && !self.sequences.iter().any(|(_, running)| prefills(running)) {
            return Ok(Admission::Full);
        }
        if prompt.tokens.is_empty() || prompt.check_places().is_err() {
            // Starting it gives the reason.
            return Ok(if full { Admission::Full } else { Admission::Now });
        }
        let tokens = keys(prompt);
        let reusable = &tokens[..prompt.first_pick()];
        // This goes before a lack of room, so that no room is made for a prompt that would wait.
        for index in 0..self.sequences.len() {
            let running = &self.sequences[index].1;
            if !prefills(running) {
                continue;
            }
            let common = common_prefix(running.text.keys(), reusable);
            let shared = common - common % PAGE_TOKENS;
            if shared > running.cached && shared >= WORTH_SHARING {
                self.add_checkpoint(index, shared, Purpose::Fork)?;
                return Ok(Admission::AfterSharedPrefix);
            }
        }
        let fits = !full && self.has_room(realm, reusable, tokens.len());
        Ok(if fits { Admission::Now } else { Admission::Full })
    }

    /// Whether every place is taken, or a sequence that has one is waiting for pages.
    pub(super) fn is_full(&self) -> bool {
        self.sequences.len() == self.capacity.spans || self.paused().next().is_some()
    }

    /// Whether a sequence that has given up its pages could go on.
    pub(super) fn has_room_for(&self, sequence: &Sequence) -> bool {
        self.has_room(sequence.realm, sequence.reusable(), sequence.text.len())
    }

    /// Whether a sequence of `length` tokens would leave each of the others room for the tokens
    /// that it has, and a page more.
    fn has_room(&self, realm: Realm, reusable: &[Key], length: usize) -> bool {
        let context = self.capacity.context;
        let running = self.sequences.iter().map(|(_, sequence)| sequence);
        let running = running.filter(|seq| seq.slot.is_some() && seq.is_busy(context));
        let promised: usize = running.map(|sequence| sequence.missing_pages() + 1).sum();
        let wanted = promised + length.div_ceil(PAGE_TOKENS);
        let free = self.cache.free_pages();
        promised == 0
            || wanted <= free
            || wanted <= free + self.cache.in_use(&self.cache.find(realm, reusable).pages)
    }

    /// Gives a sequence a slot, and as much of its tokens as the cache holds.
    pub(super) fn resume(&mut self, index: usize) -> Result<(), Error> {
        let sequence = &mut self.sequences[index].1;
        let mut hit = self.cache.find(sequence.realm, sequence.reusable());
        let (State { slot, accepted }, source) = self.cache.claim(&mut hit, sequence.asked);
        (sequence.slot, sequence.accepted) = (Some(slot), accepted);
        (sequence.cached, sequence.pages) = (hit.tokens, hit.pages);
        sequence.parted = hit.parted;
        self.transfer()?;
        if let Some(source) = source {
            self.executor.copy_state(source, slot)?;
        }
        // Two prompts have parted here, so a third is likely to.
        if self.shares_prefixes && hit.agreed >= hit.tokens + WORTH_SHARING {
            self.add_checkpoint(index, hit.agreed, Purpose::Shared)?;
        }
        self.snapshot_if_due(index)
    }

    /// Lets pre-empted sequences go on, oldest first, while there is room.
    pub(super) fn resume_paused(&mut self) -> Result<(), Error> {
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index].1;
            if sequence.is_paused(self.capacity.context) {
                if !self.has_room_for(sequence) {
                    break;
                }
                self.resume(index)?;
            }
        }
        Ok(())
    }

    /// Leaves a sequence's pages and slot to the cache.
    pub(super) fn vacate(&mut self, index: usize, near: usize) {
        let sequence = &mut self.sequences[index].1;
        if let Some(head) = &mut self.head {
            head.orphans.extend(sequence.owed_leg());
        }
        if let Some((pages, state, end)) = sequence.vacate() {
            self.cache.release(&pages, state, end, sequence.asked, near);
        }
    }

    /// Whether every grant could be given its pages.
    pub(super) fn reserve_pages(&mut self, grants: &[Grant]) -> bool {
        grants.iter().all(|grant| {
            let sequence = &mut self.sequences[grant.index].1;
            let wanted = (sequence.cached + grant.tokens).div_ceil(PAGE_TOKENS);
            (sequence.pages.len()..wanted)
                .all(|_| self.cache.grow(sequence.realm, &mut sequence.pages))
        })
    }

    /// Takes the pages of an idle sequence, or else of the youngest.
    pub(super) fn preempt(&mut self) -> Result<(), Error> {
        let context = self.capacity.context;
        let mut holders: Vec<_> = (self.sequences.iter().enumerate())
            .filter(|(_, (_, sequence))| sequence.slot.is_some())
            .map(|(index, (_, sequence))| (!sequence.is_busy(context), index))
            .collect();
        holders.sort_unstable();
        let [_, .., (idle, index)] = holders[..] else { return Err(Error::Exhausted("KV page")) };
        if idle {
            self.sequences[index].1.stop();
        }
        self.vacate(index, 0);
        self.preemptions += 1;
        Ok(())
    }
}
