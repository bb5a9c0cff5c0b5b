//! Turns the sequences' work into a step, and its answers into events.

use ninfer_program::{Capacity, LogitsOutput, PAGE_TOKENS, Pass};

use super::{Drafter, Engine, Event, SequenceId};
use crate::cache::Cache;
use crate::scheduler::{Grant, schedule};
use crate::sequence::Sequence;
use crate::{Error, leg};

/// What one step did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The sequences' results.
    pub events: Vec<Event>,
    /// The sequences that failed, each for a reason of its own. They are stopped, and stay open.
    pub failures: Vec<(SequenceId, Error)>,
}

impl Engine {
    /// Like [`step_each`](Self::step_each), for a caller whose sequences stand or fall together:
    /// one's failure is the step's error.
    pub fn step(&mut self) -> Result<Vec<Event>, Error> {
        let Outcome { events, failures } = self.step_each()?;
        match failures.into_iter().next() {
            Some((_, error)) => Err(error),
            None => Ok(events),
        }
    }

    /// Runs one batch: a token for each decoding sequence, and as much of the waiting prompts as
    /// fits beside them. A step that only prefills has no events. When pages run out, the youngest
    /// sequences give theirs up, and go on when there is room. One sequence's failure leaves the
    /// others as they would have been; after an error, close all that were running.
    ///
    /// A sequence gains at most one token, so that the caller can steer each draw. While drafts are
    /// being accepted, a call only hands out the tokens after them, and costs the device nothing.
    pub fn step_each(&mut self) -> Result<Outcome, Error> {
        let mut outcome = Outcome::default();
        for index in 0..self.sequences.len() {
            let sequence = &mut self.sequences[index].1;
            if let Some(selection) = sequence.accept_draft() {
                record(&mut self.cache, sequence, 1);
                self.answer(index, vec![selection], &mut outcome);
            }
        }
        if !outcome.events.is_empty() || !outcome.failures.is_empty() {
            return Ok(outcome);
        }

        self.guess()?;
        let grants = self.plan()?;
        let grants = self.encode_pictures(grants, &mut outcome)?;
        if grants.is_empty() {
            return Ok(outcome);
        }
        let mut selections = self.run(&grants)?.into_iter();
        // Every slot has moved on, so this must be noted before anything can fail.
        let mut answers = Vec::with_capacity(grants.len());
        let mut row = 0;
        for grant in &grants {
            let sequence = &mut self.sequences[grant.index].1;
            sequence.accepted = 0;
            sequence.drafting.owed =
                (self.drafter == Some(Drafter::Head)).then_some((sequence.cached, row));
            row += grant.tokens + sequence.drafting.guessed.len();
            record(&mut self.cache, sequence, grant.tokens);
            answers.push(selections.by_ref().take(grant.picks).collect());
            sequence.drafting.keep(selections.by_ref());
        }

        for grant in &grants {
            self.snapshot_if_due(grant.index)?;
        }
        for (grant, selections) in grants.iter().zip(answers) {
            self.answer(grant.index, selections, &mut outcome);
        }
        Ok(outcome)
    }

    /// Gives a sequence the answers for the last positions that it has run.
    fn answer(&mut self, index: usize, selections: Vec<LogitsOutput>, outcome: &mut Outcome) {
        let (id, sequence) = &mut self.sequences[index];
        let earlier_events = outcome.events.len();
        for (position, selection) in (sequence.cached - selections.len()..).zip(selections) {
            match sequence.answer(*id, position, selection) {
                Ok(event) => outcome.events.extend(event),
                Err(error) => {
                    if matches!(error, Error::NotFinite) {
                        self.cache.spoil(&sequence.pages);
                        sequence.drafting.owed = None;
                    }
                    return self.fail(index, error, outcome);
                }
            }
        }
        if outcome.events.len() > earlier_events {
            self.cache.trust(&sequence.pages, sequence.cached);
        }
    }

    fn fail(&mut self, index: usize, error: Error, outcome: &mut Outcome) {
        self.vacate(index, PAGE_TOKENS);
        let (id, sequence) = &mut self.sequences[index];
        sequence.stop();
        outcome.failures.push((*id, error));
    }

    /// The spans of the next step, with their pages reserved.
    fn plan(&mut self) -> Result<Vec<Grant>, Error> {
        self.resume_paused()?;
        loop {
            let Capacity { context, tokens, logit_rows: picks, .. } = self.capacity;
            let sequences = || self.sequences.iter().map(|(_, sequence)| sequence);
            let work: Vec<_> = sequences().map(|sequence| sequence.work(context)).collect();
            let guessed: usize = sequences().map(|sequence| sequence.drafting.guessed.len()).sum();
            let grants = schedule(
                &work,
                &Capacity {
                    tokens: tokens - guessed,
                    logit_rows: picks - guessed,
                    ..self.capacity
                },
            );
            let reserved = self.reserve_pages(&grants);
            self.transfer()?;
            if reserved {
                return Ok(grants);
            }
            self.preempt()?;
        }
    }

    /// Runs the tower on the pictures that the step reaches, and on no others. Returns the grants of
    /// the sequences that this did not fail.
    fn encode_pictures(
        &mut self,
        grants: Vec<Grant>,
        outcome: &mut Outcome,
    ) -> Result<Vec<Grant>, Error> {
        // The head reads each position's next token.
        let ahead = usize::from(self.drafter == Some(Drafter::Head));
        let mut kept = Vec::with_capacity(grants.len());
        for &grant in &grants {
            let Some(tower) = &mut self.tower else { return Ok(grants) };
            let Sequence { text, cached, .. } = &mut self.sequences[grant.index].1;
            let mut runs: Vec<_> =
                text.unencoded(*cached..*cached + grant.tokens + ahead).collect();
            match tower.fill(&mut runs) {
                Ok(()) => kept.push(grant),
                Err(fault @ Error::Backend(ninfer_program::Error::Device(_))) => return Err(fault),
                Err(error) => self.fail(grant.index, error, outcome),
            }
        }
        Ok(kept)
    }

    fn run(&mut self, grants: &[Grant]) -> Result<Vec<LogitsOutput>, Error> {
        grants.iter().for_each(|grant| self.sequences[grant.index].1.anticipate());
        let legs = grants.iter().map(|grant| {
            let sequence = &self.sequences[grant.index].1;
            let end = sequence.cached + grant.tokens;
            (sequence.main_leg(grant.tokens), sequence.picks(end - grant.picks..end))
        });
        leg::run(&mut *self.executor, Pass::Main, &legs.collect::<Vec<_>>())
    }
}

/// Notes that the back end holds `count` more of a sequence's tokens.
fn record(cache: &mut Cache, sequence: &mut Sequence, count: usize) {
    let Sequence { text, asked, cached, pages, .. } = sequence;
    cache.record(pages, *cached, &text.keys()[*cached..][..count], *asked);
    *cached += count;
}
