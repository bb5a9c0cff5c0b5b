//! Speculative decoding: proposes the decoding sequences' next tokens, for the coming step to verify.

use super::Engine;
use super::mtp::{Guesser, MtpBatch};
use crate::drafting::{Choice, Governor, Offer, StepLoad};
use crate::error::Error;
use crate::sequence::MtpReading;

/// The last tokens of a prompt, which the MTP head reads even if it cannot afford them all.
const PROMPT_END_TOKENS: usize = 512;
/// The drafts of so many sequences still make a step that any card runs at about the speed of its memory.
const FEW_SEQUENCES: usize = 4;

/// What proposes draft tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drafter {
    /// A look-up in the sequence's own text, which any model can use.
    Ngram,
    /// The model's own head for multi-token prediction.
    Mtp,
    /// Whichever of the two promises more, for each sequence and step.
    Both,
}

impl Drafter {
    /// Whether it needs a program with an MTP pass.
    pub fn uses_mtp(self) -> bool {
        self != Self::Ngram
    }

    fn uses_ngrams(self) -> bool {
        self != Self::Mtp
    }
}

/// How many draft tokens a step has, up to [`Capacity::drafts`](ninfer_program::Capacity::drafts) for
/// each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftCount {
    /// All that there is room for. No step then depends on the clock.
    Fixed,
    /// Fixed while up to four sequences run, and measured while more do.
    FixedWhenFew,
    /// As many as pay, by their measured acceptance and cost. That may be none.
    Measured,
}

pub(super) struct Speculation {
    drafter: Drafter,
    count: DraftCount,
    pub(super) governor: Governor,
}

/// The drafts of the coming step.
struct DraftPlan {
    /// Each sequence's place among the running ones, and what it gets.
    choices: Vec<(usize, Choice)>,
    /// Those that have the head's first guess.
    guessers: Vec<Guesser>,
}

impl Engine {
    /// Verifies a [fixed](DraftCount::Fixed) number of draft tokens beside each decoded token. Call it
    /// before the first request.
    pub fn speculate(&mut self, drafter: Drafter) -> Result<(), Error> {
        self.speculate_with(drafter, DraftCount::Fixed)
    }

    /// The same for any way to choose the number.
    pub fn speculate_with(&mut self, drafter: Drafter, count: DraftCount) -> Result<(), Error> {
        if drafter.uses_mtp() && self.mtp_vocab.is_none() {
            return Err(Error::NoMtpHead);
        }
        self.speculation = Some(Speculation { drafter, count, governor: Governor::default() });
        Ok(())
    }

    pub(super) fn uses_mtp(&self) -> bool {
        self.speculation.as_ref().is_some_and(|speculation| speculation.drafter.uses_mtp())
    }

    pub(super) fn record_accepted(&mut self, count: usize) {
        if let Some(speculation) = &mut self.speculation {
            speculation.governor.record_accepted(count);
        }
    }

    /// Gives each decoding sequence its draft tokens, and pages for them.
    pub(super) fn propose_drafts(&mut self) -> Result<(), Error> {
        let Some(mut speculation) = self.speculation.take() else { return Ok(()) };
        let proposed = self.propose_with(&mut speculation);
        self.speculation = Some(speculation);
        proposed
    }

    fn propose_with(&mut self, speculation: &mut Speculation) -> Result<(), Error> {
        let began = self.timing.now();
        let Speculation { drafter, count, ref mut governor } = *speculation;
        for sequence in &mut self.scheduler.running {
            // A sequence that the last step had no room for has proposals left.
            sequence.speculation.proposed.clear();
            if sequence.is_decoding() {
                sequence.score_guesses(&mut governor.acceptance, drafter.uses_ngrams());
            }
        }
        let load = self.coming_load();
        let are_few = self.scheduler.running.len() <= FEW_SEQUENCES;
        let plan = match count {
            DraftCount::Fixed => self.plan_fixed(drafter)?,
            DraftCount::FixedWhenFew if are_few => self.plan_fixed(drafter)?,
            _ => self.plan_measured(drafter, governor, load)?,
        };
        self.carry_out(plan, governor, load)?;
        governor.record_proposing(self.timing.seconds_since(began));
        Ok(())
    }

    /// The places of the running sequences that can have drafts, each with how many at most.
    fn room_for_drafts(&self, most: usize) -> Vec<(usize, usize)> {
        let (context, most) = (self.capacity().context, most.min(self.capacity().drafts));
        let rooms = self.scheduler.running.iter().map(|it| it.room_for_drafts(context).min(most));
        rooms.enumerate().filter(|&(_, room)| room > 0).collect()
    }

    /// Shares the spare rows equally. A look-up drafts no further than it has matched.
    fn plan_fixed(&mut self, drafter: Drafter) -> Result<DraftPlan, Error> {
        let running = &self.scheduler.running;
        let rooms = self.room_for_drafts(self.scheduler.spare_rows() / running.len().max(1));
        let choose = |(index, room): (usize, usize)| {
            let matched = running[index].ngram_match();
            let is_mtp = drafter.uses_mtp() && matched == 0;
            (index, Choice { drafts: if is_mtp { room } else { room.min(matched) }, is_mtp })
        };
        let choices: Vec<_> = rooms.into_iter().map(choose).collect();
        let wants_guess = |place| choices.iter().any(|&(index, it)| index == place && it.is_mtp);
        let batch = self.catch_up_batch(|_| true, wants_guess);
        Ok(DraftPlan { guessers: self.run_mtp(batch)?, choices })
    }

    fn plan_measured(
        &mut self,
        drafter: Drafter,
        governor: &mut Governor,
        load: StepLoad,
    ) -> Result<DraftPlan, Error> {
        let spare_rows = self.scheduler.spare_rows();
        let offer = |(index, room): (usize, usize)| {
            let most_mtp = if drafter.uses_mtp() { room } else { 0 };
            (index, self.scheduler.running[index].offer(&governor.acceptance, room, most_mtp))
        };
        let (places, mut offers): (Vec<_>, Vec<Offer>) =
            self.room_for_drafts(spare_rows).into_iter().map(offer).unzip();
        let may_draft = !offers.is_empty() && governor.may_draft(load);

        let mut guessers = Vec::new();
        if drafter.uses_mtp() {
            let runs_head = governor.runs_head(load, &offers, spare_rows);
            if !runs_head && !offers.is_empty() {
                governor.acceptance.fade_mtp();
                for &index in &places {
                    self.scheduler.running[index].speculation.acceptance.fade_mtp();
                }
            }
            let reads = |reading: &MtpReading| match reading.prompt_left {
                Some(left) => governor.reads_prompt(left < PROMPT_END_TOKENS),
                None => runs_head,
            };
            // A guess costs a product with the whole vocabulary, which a good match makes needless.
            let wants_guess = |index| {
                let offer = places.binary_search(&index).map(|at| &offers[at]);
                may_draft && runs_head && offer.is_ok_and(|it| it.mtp.first() > it.ngram.first())
            };
            let batch = self.catch_up_batch(reads, wants_guess);
            guessers = self.run_timed(batch, true, governor, load)?;
        }

        for (&index, offer) in places.iter().zip(&mut offers) {
            let has_guess = !self.scheduler.running[index].speculation.mtp_guesses.is_empty();
            offer.mtp.truncate(if has_guess { governor.acceptance.most_mtp_guesses() } else { 0 });
        }
        let choices =
            if may_draft { governor.choose(load, &offers, spare_rows) } else { Vec::new() };
        Ok(DraftPlan { choices: places.into_iter().zip(choices).collect(), guessers })
    }

    fn carry_out(
        &mut self,
        DraftPlan { choices, mut guessers }: DraftPlan,
        governor: &mut Governor,
        load: StepLoad,
    ) -> Result<(), Error> {
        let mut from_head = vec![0; self.scheduler.running.len()];
        for (index, choice) in choices.into_iter().filter(|(_, choice)| choice.drafts > 0) {
            let drafts = self.scheduler.allocate_for_drafts(index, choice.drafts);
            if choice.is_mtp {
                from_head[index] = drafts;
            } else {
                self.scheduler.running[index].propose_from_ngrams(drafts);
            }
        }
        self.run_cache_copies()?;

        while !guessers.is_empty() {
            let running = &self.scheduler.running;
            let guessed = |index: usize| running[index].speculation.mtp_guesses.len();
            guessers.retain(|guesser| guessed(guesser.index) < from_head[guesser.index]);
            guessers = self.run_timed(self.next_guess_batch(&guessers), false, governor, load)?;
        }
        for (sequence, drafts) in self.scheduler.running.iter_mut().zip(from_head) {
            let state = &mut sequence.speculation;
            state.proposed.extend(state.mtp_guesses.iter().take(drafts));
        }
        Ok(())
    }

    /// Runs a pass of the head, and tells the governor what it took.
    fn run_timed(
        &mut self,
        batch: MtpBatch,
        is_first: bool,
        governor: &mut Governor,
        load: StepLoad,
    ) -> Result<Vec<Guesser>, Error> {
        let (began, has_prompt) = (self.timing.now(), batch.has_prompt);
        let guessers = self.run_mtp(batch)?;
        let seconds = self.timing.seconds_since(began);
        if has_prompt {
            governor.record_reading(seconds);
        } else if !guessers.is_empty() {
            governor.record_pass(load, is_first, seconds);
        }
        Ok(guessers)
    }
}
