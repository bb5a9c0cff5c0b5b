//! A sequence's drafts: guessed, verified in one step, and then accepted one at a time.
//!
//! A token is drawn exactly as it would be without drafts, from the seed and its position. A draft
//! is accepted if it is that token, and the answer that was computed after it then serves the next
//! draw. So drafts change the speed and never the distribution, whatever steers the draws.

use std::collections::VecDeque;
use std::ops::Range;

use ninfer_program::LogitsOutput;

use super::{Activity, Sequence};
use crate::leg::Leg;
use crate::ngram::Ngrams;

/// How a sequence's drafts have fared since its prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drafts {
    /// Tokens that were guessed and verified.
    pub drafted: usize,
    /// Those that were right.
    pub accepted: usize,
}

#[derive(Default)]
pub(crate) struct Drafting {
    /// For the next step to verify.
    pub(crate) guessed: Vec<u32>,
    /// The last step's drafts, each with the answer that follows it.
    verified: VecDeque<(u32, LogitsOutput)>,
    /// The position and the row at which its last span began, until the head has run over it.
    pub(crate) owed: Option<(usize, usize)>,
    pub(crate) tally: Drafts,
    ngrams: Ngrams,
}

impl Drafting {
    pub(crate) fn keep(&mut self, answers: impl Iterator<Item = LogitsOutput>) {
        self.tally.drafted += self.guessed.len();
        self.verified = self.guessed.drain(..).zip(answers).collect();
    }

    pub(crate) fn reject(&mut self) {
        self.verified.clear();
    }
}

impl Sequence {
    /// How many drafts could follow its next step's one token; none unless it is decoding.
    pub(crate) fn room_for_drafts(&self, context: usize) -> usize {
        let generating = matches!(self.activity, Activity::Generating(_));
        let decoding = generating && self.slot.is_some() && self.cached + 1 == self.text.len();
        if decoding { context.saturating_sub(self.text.len() + 1) } else { 0 }
    }

    pub(crate) fn guess_from_ngrams(&mut self, most: usize) {
        self.drafting.guessed = self.drafting.ngrams.guess(self.text.keys(), most);
    }

    /// The answer after the next verified draft, if that is the token which was drawn.
    pub(crate) fn accept_draft(&mut self) -> Option<LogitsOutput> {
        let (draft, answer) = self.drafting.verified.pop_front()?;
        let usable =
            matches!(&self.activity, Activity::Generating(sampler) if sampler.can_use(&answer));
        if !usable || self.text.tokens()[self.cached..] != [draft] {
            self.drafting.reject();
            return None;
        }
        self.drafting.tally.accepted += 1;
        self.accepted += 1;
        Some(answer)
    }

    /// The head's span over what was kept of the last step: each position with the token after it.
    pub(crate) fn owed_leg(&mut self) -> Option<Leg> {
        let (start, recall) = self.drafting.owed.take()?;
        let next: Range<usize> = start + 1..self.text.len().min(self.cached + 1);
        let tokens = self.text.tokens().get(next.clone()).filter(|tokens| !tokens.is_empty())?;
        Some(Leg { rows: self.text.rows(next), recall, ..self.leg(start, tokens.to_vec()) })
    }

    /// The head's span over its own last guess, whose row was `recall`.
    pub(crate) fn guessing_leg(&self, recall: usize) -> Leg {
        let last = self.drafting.guessed.len() - 1;
        Leg { recall, ..self.leg(self.cached + last, vec![self.drafting.guessed[last]]) }
    }
}
