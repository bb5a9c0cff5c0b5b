//! Turns the sequences' work into a step, and its answers into events.

use ninfer_program::{Capacity, Pass, Selection};

use super::{Drafter, Engine, Event, SequenceId};
use crate::cache::Cache;
use crate::scheduler::{Grant, schedule};
use crate::sequence::Sequence;
use crate::{Error, leg};

impl Engine {
    /// Runs one batch: a token for each decoding sequence, and as much of the waiting prompts as
    /// fits beside them. A step that only prefills has no events. When pages run out, the youngest
    /// sequences give theirs up, and go on when there is room. After an error, close the sequences
    /// that were running.
    ///
    /// A sequence gains at most one token, so that the caller can steer each draw. While drafts are
    /// being accepted, a call only hands out the tokens after them, and costs the device nothing.
    pub fn step(&mut self) -> Result<Vec<Event>, Error> {
        let mut events = Vec::new();
        for (id, sequence) in &mut self.sequences {
            if let Some(selection) = sequence.accept_draft() {
                record(&mut self.cache, sequence, 1);
                events.push(answer(*id, sequence, selection)?);
            }
        }
        if !events.is_empty() {
            return Ok(events);
        }

        self.guess()?;
        let grants = self.plan()?;
        if grants.is_empty() {
            return Ok(events);
        }
        self.encode_pictures(&grants)?;
        let mut selections = self.run(&grants)?.into_iter();
        // Every slot has moved on, so this must be noted before anything can fail.
        let (mut answers, mut row) = (Vec::new(), 0);
        for grant in &grants {
            let sequence = &mut self.sequences[grant.index].1;
            sequence.accepted = 0;
            sequence.drafting.owed =
                (self.drafter == Some(Drafter::Head)).then_some((sequence.cached, row));
            row += grant.tokens + sequence.drafting.guessed.len();
            record(&mut self.cache, sequence, grant.tokens);
            answers.extend(
                selections.by_ref().take(grant.picks).map(|selection| (grant.index, selection)),
            );
            sequence.drafting.keep(selections.by_ref());
        }

        grants.iter().try_for_each(|grant| self.snapshot_if_due(grant.index))?;
        let events = answers.into_iter().map(|(index, selection)| {
            let (id, sequence) = &mut self.sequences[index];
            answer(*id, sequence, selection)
        });
        events.collect()
    }

    /// The spans of the next step, with their pages reserved.
    fn plan(&mut self) -> Result<Vec<Grant>, Error> {
        self.resume_paused()?;
        loop {
            let Capacity { context, tokens, picks, .. } = self.capacity;
            let sequences = || self.sequences.iter().map(|(_, sequence)| sequence);
            let work: Vec<_> = sequences().map(|sequence| sequence.work(context)).collect();
            let guessed: usize = sequences().map(|sequence| sequence.drafting.guessed.len()).sum();
            let grants = schedule(
                &work,
                &Capacity { tokens: tokens - guessed, picks: picks - guessed, ..self.capacity },
            );
            let reserved = self.reserve_pages(&grants);
            self.transfer()?;
            if reserved {
                return Ok(grants);
            }
            self.preempt()?;
        }
    }

    /// Runs the tower on the pictures that the step reaches, and on no others.
    fn encode_pictures(&mut self, grants: &[Grant]) -> Result<(), Error> {
        let Some(tower) = &mut self.tower else { return Ok(()) };
        // The head reads each position's next token.
        let ahead = usize::from(self.drafter == Some(Drafter::Head));
        grants.iter().try_for_each(|grant| {
            let Sequence { text, cached, .. } = &mut self.sequences[grant.index].1;
            tower.fill(
                &mut text.unencoded(*cached..*cached + grant.tokens + ahead).collect::<Vec<_>>(),
            )
        })
    }

    fn run(&mut self, grants: &[Grant]) -> Result<Vec<Selection>, Error> {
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

fn answer(id: SequenceId, sequence: &mut Sequence, selection: Selection) -> Result<Event, Error> {
    let log_prob = selection.target_log_prob;
    if let Some(token) = sequence.draw(selection)? {
        sequence.append(token);
        return Ok(Event::Token(id, token));
    }
    let log_prob = log_prob.filter(|log_prob| log_prob.is_finite());
    Ok(Event::Scored(id, log_prob.ok_or(Error::NotFinite)?))
}
