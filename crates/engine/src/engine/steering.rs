//! Steers a generating sequence's draws. A new prompt undoes all of it.

use super::{Engine, SequenceId};
use crate::sampling::Sampler;
use crate::{Error, LogProbs};

impl Engine {
    /// Adds amounts to some tokens' logits, in every draw.
    pub fn bias(&mut self, id: SequenceId, amounts: &[(u32, f32)]) -> Result<(), Error> {
        amounts.iter().try_for_each(|&(token, _)| self.check_tokens(&[token]))?;
        self.steer(id, |sampler| amounts.iter().for_each(|&(token, by)| sampler.adjust(token, by)));
        // What was verified ahead lacks these amounts.
        let index = self.index(id);
        self.sequences[index].1.drafting.reject();
        Ok(())
    }

    /// Replaces the list of tokens that may not be drawn. Unlike a restriction, a short list costs
    /// nothing.
    pub fn ban(&mut self, id: SequenceId, tokens: &[u32]) {
        self.steer(id, |sampler| sampler.ban(tokens));
    }

    /// Draws only tokens `t` for which bit `t % 32` of `allowed[t / 32]` is set, or any again.
    pub fn restrict(&mut self, id: SequenceId, allowed: Option<Vec<u32>>) {
        self.steer(id, |sampler| sampler.allowed = allowed);
    }

    /// Keeps each drawn token's log-probability, and those of this many alternatives.
    pub fn keep_log_probs(&mut self, id: SequenceId, alternatives: usize) {
        self.steer(id, |sampler| sampler.alternatives = Some(alternatives));
    }

    /// What was kept of the last draw.
    pub fn take_log_probs(&mut self, id: SequenceId) -> Option<LogProbs> {
        self.steer(id, |sampler| sampler.log_probs.take()).flatten()
    }

    fn steer<T>(&mut self, id: SequenceId, change: impl FnOnce(&mut Sampler) -> T) -> Option<T> {
        let index = self.index(id);
        self.sequences[index].1.sampler().map(change)
    }
}
