//! Shares the pages among sequences: who may start, who is pre-empted, and who goes on.

use ninfer_program::PAGE_TOKENS;

use super::Engine;
use crate::Error;
use crate::cache::common_prefix;
use crate::scheduler::Grant;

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
            preemptions: self.preemptions,
        }
    }

    /// Whether a new sequence should start on these tokens.
    pub fn admission(&mut self, tokens: &[u32]) -> Result<Admission, Error> {
        let context = self.capacity.context;
        let paused = self.sequences.iter().any(|(_, sequence)| sequence.is_paused(context));
        if paused || self.sequences.len() == self.capacity.spans {
            return Ok(Admission::Full);
        }
        let reusable = &tokens[..tokens.len().saturating_sub(1)];
        let realm = self.realm + u64::from(!self.shares_prefixes);
        for index in 0..self.sequences.len() {
            let running = &self.sequences[index].1;
            if running.realm != realm || running.tokens.len() < running.cached + PAGE_TOKENS {
                continue;
            }
            let common = common_prefix(&running.tokens, reusable);
            let shared = common - common % PAGE_TOKENS;
            if running.is_busy(context) && shared > running.cached && shared >= WORTH_SHARING {
                self.add_checkpoint(index, shared, true)?;
                return Ok(Admission::AfterSharedPrefix);
            }
        }
        let fits = self.has_room(realm, reusable, tokens.len());
        Ok(if fits { Admission::Now } else { Admission::Full })
    }

    /// Whether a sequence of `length` tokens would leave each of the others room for the tokens
    /// that it has, and a page more.
    fn has_room(&self, realm: u64, reusable: &[u32], length: usize) -> bool {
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
        let hit = self.cache.find(sequence.realm, sequence.reusable());
        let (slot, source) = self.cache.claim(&hit, sequence.asked);
        (sequence.slot, sequence.cached, sequence.pages) = (Some(slot), hit.tokens, hit.pages);
        if let Some(source) = source {
            self.executor.copy_state(source, slot)?;
        }
        // Two prompts have parted here, so a third is likely to.
        if self.shares_prefixes && hit.agreed >= hit.tokens + WORTH_SHARING {
            self.add_checkpoint(index, hit.agreed, true)?;
        }
        self.snapshot_if_due(index)
    }

    /// Lets pre-empted sequences go on, oldest first, while there is room.
    pub(super) fn resume_paused(&mut self) -> Result<(), Error> {
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index].1;
            if sequence.is_paused(self.capacity.context) {
                if !self.has_room(sequence.realm, sequence.reusable(), sequence.tokens.len()) {
                    break;
                }
                self.resume(index)?;
            }
        }
        Ok(())
    }

    /// Leaves a sequence's pages and slot to the cache.
    pub(super) fn vacate(&mut self, index: usize, near: usize) {
        if let Some((pages, slot, end)) = self.sequences[index].1.vacate() {
            self.cache.release(&pages, slot, end, near);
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
