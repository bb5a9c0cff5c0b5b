//! Lets the caller take a sequence's place for another, and give it back later.

use super::{Engine, SequenceId};
use crate::Error;

impl Engine {
    /// Leaves a sequence's pages and slot to the cache, and frees its place for another. It keeps its
    /// text and its steering, but may only be [resumed](Self::try_resume) or closed.
    pub fn suspend(&mut self, id: SequenceId) {
        let index = self.index(id);
        self.preemptions += u64::from(self.sequences[index].1.slot.is_some());
        self.vacate(index, 0);
        self.suspended.push(self.sequences.remove(index));
    }

    /// Lets a suspended sequence go on as the youngest, and says whether there was room for that.
    pub fn try_resume(&mut self, id: SequenceId) -> Result<bool, Error> {
        let found = self.suspended.iter().position(|&(suspended, _)| suspended == id);
        let index = found.expect("the sequence is suspended");
        let sequence = &self.suspended[index].1;
        let busy = sequence.is_busy(self.capacity.context);
        if self.is_full() || busy && !self.has_room_for(sequence) {
            return Ok(false);
        }
        self.sequences.push(self.suspended.remove(index));
        if busy {
            self.resume(self.sequences.len() - 1)?;
        }
        Ok(true)
    }

    /// The sequences that were pre-empted, and hold a place while they wait for pages.
    pub fn paused(&self) -> impl Iterator<Item = SequenceId> {
        let context = self.capacity.context;
        let paused = self.sequences.iter().filter(move |(_, sequence)| sequence.is_paused(context));
        paused.map(|&(id, _)| id)
    }
}
