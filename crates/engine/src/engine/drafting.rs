//! Guesses the decoding sequences' next tokens, for the coming step to verify.

use std::sync::Arc;

use ninfer_program::{LogitsRequest, PAGE_TOKENS, Pass, Program};

use super::{Engine, SequenceId};
use crate::leg::{self, Leg};
use crate::{Drafts, Error};

/// What guesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drafter {
    /// A look-up in the sequence's own text, which any model can use.
    Ngram,
    /// The program's draft pass.
    Head,
}

/// A program's draft pass.
pub(super) struct Head {
    /// The token behind each of its logits, if they are only some of all.
    tokens: Option<Arc<[u32]>>,
    /// What it has yet to run for sequences that have left. Their pages stay in the cache.
    pub(super) orphans: Vec<Leg>,
}

impl Head {
    pub(super) fn of(program: &Program) -> Option<Self> {
        program
            .has_mtp_pass()
            .then(|| Self { tokens: program.draft_tokens().cloned(), orphans: Vec::new() })
    }
}

impl Engine {
    /// Verifies up to [`Capacity::drafts`](ninfer_program::Capacity::drafts) guesses beside each
    /// decoded token. Call it before the first prompt.
    pub fn speculate(&mut self, drafter: Drafter) -> Result<(), Error> {
        if drafter == Drafter::Head && self.head.is_none() {
            return Err(Error::NoDraftHead);
        }
        self.drafter = Some(drafter);
        Ok(())
    }

    /// How a sequence's drafts have fared.
    pub fn drafts(&self, id: SequenceId) -> Drafts {
        self.sequences[self.index(id)].1.drafting.tally
    }

    /// Leaves each decoding sequence its guesses, and pages for them.
    pub(super) fn guess(&mut self) -> Result<(), Error> {
        let Some(drafter) = self.drafter else { return Ok(()) };
        let context = self.capacity.context;
        // In a full batch the device has no idle arithmetic to spend on guesses.
        let busy = self.sequences.iter().filter(|(_, sequence)| sequence.is_busy(context)).count();
        let rows = self.capacity.logit_rows.min(self.capacity.tokens) / busy.max(1);
        let most = self.capacity.drafts.min(rows.saturating_sub(1));
        let mut wanted: Vec<usize> = self
            .sequences
            .iter()
            .map(|(_, sequence)| sequence.room_for_drafts(context).min(most))
            .collect();

        // A sequence that the last step had no room for has guesses left.
        self.sequences.iter_mut().for_each(|(_, sequence)| sequence.drafting.guessed.clear());
        let mut guessing = self.catch_up(&wanted)?;
        for (index, wanted) in wanted.iter_mut().enumerate().filter(|(_, wanted)| **wanted > 0) {
            *wanted = self.reserve_for_drafts(index, *wanted);
            let sequence = &mut self.sequences[index].1;
            match drafter {
                Drafter::Ngram => sequence.guess_from_ngrams(*wanted),
                Drafter::Head => sequence.drafting.guessed.truncate(*wanted),
            }
        }
        self.transfer()?;
        loop {
            guessing.retain(|&(index, _)| {
                self.sequences[index].1.drafting.guessed.len() < wanted[index]
            });
            if guessing.is_empty() {
                return Ok(());
            }
            let legs = guessing
                .iter()
                .map(|&(index, row)| (self.sequences[index].1.guessing_leg(row), Some(index)));
            guessing = self.run_head(legs.collect())?;
        }
    }

    /// Runs the head over the last step, which also gives the first guesses.
    fn catch_up(&mut self, wanted: &[usize]) -> Result<Vec<(usize, usize)>, Error> {
        let owed = self.sequences.iter_mut().enumerate().filter_map(|(index, (_, sequence))| {
            Some((sequence.owed_leg()?, (wanted[index] > 0).then_some(index)))
        });
        let orphans = self.head.iter_mut().flat_map(|head| head.orphans.drain(..));
        let legs: Vec<_> = owed.chain(orphans.map(|leg| (leg, None))).collect();
        if legs.is_empty() { Ok(Vec::new()) } else { self.run_head(legs) }
    }

    /// Runs the legs, and adds a guess to each sequence that is named. Returns those sequences, each
    /// with the row that its guess came from.
    fn run_head(&mut self, legs: Vec<(Leg, Option<usize>)>) -> Result<Vec<(usize, usize)>, Error> {
        let (mut guessing, mut rows) = (Vec::new(), 0);
        let legs = legs.into_iter().map(|(leg, guesser)| {
            rows += leg.tokens.len();
            guessing.extend(guesser.map(|index| (index, rows - 1)));
            (
                leg,
                guesser
                    .iter()
                    .map(|_| LogitsRequest { top_k: 1, ..LogitsRequest::default() })
                    .collect(),
            )
        });
        let answers = leg::run(&mut *self.executor, Pass::Mtp, &legs.collect::<Vec<_>>())?;
        let listed = self.head.as_ref().and_then(|head| head.tokens.as_deref());
        for (&(index, _), answer) in guessing.iter().zip(answers) {
            // A broken head may rank nothing, or nonsense. Any token will do: it is only a guess.
            let best = answer.candidates.first().map(|best| best.token);
            let token = listed.map_or(best, |listed| listed.get(best? as usize).copied());
            let token = token.filter(|&token| (token as usize) < self.vocab);
            self.sequences[index].1.drafting.guessed.push(token.unwrap_or(0));
        }
        Ok(guessing)
    }

    /// How many of the `wanted` drafts there are pages for. Drafts take no page that a sequence may
    /// need for a token in this step.
    fn reserve_for_drafts(&mut self, index: usize, wanted: usize) -> usize {
        let others = self.sequences.len() - 1;
        let sequence = &mut self.sequences[index].1;
        let length = sequence.text.len();
        if length + wanted > sequence.pages.len() * PAGE_TOKENS && self.cache.free_pages() > others
        {
            self.cache.grow(sequence.realm, &mut sequence.pages);
        }
        wanted.min((sequence.pages.len() * PAGE_TOKENS).saturating_sub(length))
    }
}
