//! A sequence's draft tokens: proposed, verified in one step, and then accepted one at a time.
//!
//! A token is drawn exactly as it would be without speculative decoding, from the seed and its
//! position. A draft is accepted if it is that token, and the logits that were computed after it then
//! serve the next draw. So drafts change the speed and never the distribution, whatever steers the
//! draws.

use std::collections::VecDeque;
use std::ops::AddAssign;

use ninfer_program::{LogitsOutput, limits};

use super::{Activity, Sequence};
use crate::cache::PrefixCache;
use crate::drafting::{Acceptance, GuessKind, Offer};
use crate::ngram::Ngrams;
use crate::span::OwnedSpan;

/// How draft tokens have fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftStats {
    /// Tokens that were proposed and verified.
    pub drafted: usize,
    /// Those that were right.
    pub accepted: usize,
}

impl AddAssign for DraftStats {
    fn add_assign(&mut self, other: Self) {
        self.drafted += other.drafted;
        self.accepted += other.accepted;
    }
}

/// A span of the last step that the MTP head has yet to read.
#[derive(Clone, Copy)]
pub(crate) struct MtpCatchUp {
    /// The position at which the span began.
    pub(crate) start: usize,
    /// The row of the step at which it began.
    pub(crate) previous_row: usize,
}

/// What the MTP head can read of a span of the last step.
pub(crate) struct MtpReading {
    pub(crate) span: OwnedSpan<'static>,
    /// If it is a chunk of a prompt, how many of that prompt's tokens are still to come.
    pub(crate) prompt_left: Option<usize>,
}

struct VerifiedDraft {
    token: u32,
    /// The logits that follow it.
    output: LogitsOutput,
}

#[derive(Default)]
pub(crate) struct SpeculationState {
    /// Draft tokens for the next step to verify.
    pub(crate) proposed: Vec<u32>,
    /// The last step's drafts that have been neither accepted nor rejected.
    verified: VecDeque<VerifiedDraft>,
    pub(crate) mtp_catch_up: Option<MtpCatchUp>,
    pub(crate) stats: DraftStats,
    pub(crate) acceptance: Acceptance,
    ngrams: Ngrams,
    /// The MTP head's latest guesses, whether or not they are verified.
    pub(crate) mtp_guesses: Vec<u32>,
    /// The position of the first of them.
    guessed_from: usize,
}

impl SpeculationState {
    /// Takes one of `outputs` for each proposed token.
    pub(crate) fn keep_verified(&mut self, outputs: impl Iterator<Item = LogitsOutput>) {
        self.stats.drafted += self.proposed.len();
        let pairs = self.proposed.drain(..).zip(outputs);
        self.verified = pairs.map(|(token, output)| VerifiedDraft { token, output }).collect();
    }

    pub(super) fn discard_drafts(&mut self) {
        self.proposed.clear();
        self.verified.clear();
    }
}

impl Sequence {
    /// Whether all that it has to compute is the token that it has drawn.
    pub(crate) fn is_decoding(&self) -> bool {
        matches!(self.activity, Activity::Generating(_)) && self.computed + 1 == self.content.len()
    }

    /// How many draft tokens could follow its next step's one token; none unless it is decoding.
    pub(crate) fn room_for_drafts(&self, context: usize) -> usize {
        if self.is_decoding() { context.saturating_sub(self.content.len() + 1) } else { 0 }
    }

    /// Counts how the last guesses compare with the text that has come since.
    pub(crate) fn score_guesses(&mut self, shared: &mut Acceptance, uses_ngrams: bool) {
        let state = &mut self.speculation;
        let mut score = |kind, is_right| state.acceptance.record(shared, kind, is_right);
        let came = &self.content.tokens()[state.guessed_from..];
        for (earlier, (guess, &token)) in state.mtp_guesses.drain(..).zip(came).enumerate() {
            score(GuessKind::Mtp { earlier }, guess == token);
            if guess != token {
                break;
            }
        }
        state.guessed_from = self.content.len();
        if uses_ngrams {
            let score = |matched, is_right| score(GuessKind::Ngram { matched }, is_right);
            state.ngrams.follow(self.content.keys(), score);
        }
    }

    /// The chances of up to `most` drafts from a look-up, and of `most_mtp` from the head.
    pub(crate) fn offer(&self, shared: &Acceptance, most: usize, most_mtp: usize) -> Offer {
        let SpeculationState { acceptance, ngrams, .. } = &self.speculation;
        let guesses = (ngrams.matched()..).zip(ngrams.guesses(self.content.keys())).take(most);
        Offer {
            ngram: acceptance
                .chances(shared, guesses.map(|(matched, _)| GuessKind::Ngram { matched })),
            mtp: acceptance
                .chances(shared, (0..most_mtp).map(|earlier| GuessKind::Mtp { earlier })),
        }
    }

    /// How many tokens have matched earlier text.
    pub(crate) fn ngram_match(&self) -> usize {
        self.speculation.ngrams.matched()
    }

    pub(crate) fn propose_from_ngrams(&mut self, most: usize) {
        let state = &mut self.speculation;
        state.proposed.extend(state.ngrams.guesses(self.content.keys()).take(most));
    }

    /// The logits after the next verified draft, if that is the token which was drawn.
    pub(crate) fn accept_draft(&mut self) -> Option<LogitsOutput> {
        let VerifiedDraft { token, output } = self.speculation.verified.pop_front()?;
        let was_drawn = self.content.tokens()[self.computed..] == [token];
        if !was_drawn || !self.sampler()?.can_draw_from(&output) {
            self.speculation.verified.clear();
            return None;
        }
        self.speculation.stats.accepted += 1;
        self.state.accepted += 1;
        Some(output)
    }

    /// The MTP head's span over what was kept of the last step. The head reads each position's hidden
    /// state together with the token after it.
    pub(crate) fn take_mtp_catch_up(&mut self, cache: &PrefixCache) -> Option<MtpReading> {
        let is_prompt = self.mtp_has_prompt_to_read() || self.computed + 1 < self.content.len();
        let MtpCatchUp { start, previous_row } = self.speculation.mtp_catch_up.take()?;
        let following = start + 1..self.content.len().min(self.computed + 1);
        let tokens = self.content.tokens().get(following.clone()).filter(|it| !it.is_empty())?;
        let span = OwnedSpan {
            input_embeds: self.content.embeds(following),
            previous_row,
            ..self.mtp_span(cache, start, tokens.to_vec())
        };
        Some(MtpReading {
            span,
            prompt_left: is_prompt.then(|| self.content.len() - self.computed),
        })
    }

    /// Whether the MTP head is further behind than a decode step could have left it.
    pub(crate) fn mtp_has_prompt_to_read(&self) -> bool {
        let catch_up = self.speculation.mtp_catch_up.as_ref();
        catch_up.is_some_and(|it| self.computed > it.start + 1 + limits::DRAFTS)
    }

    /// The MTP head's span over its own last guess, which came from `previous_row`.
    pub(crate) fn mtp_guess_span(
        &self,
        cache: &PrefixCache,
        previous_row: usize,
    ) -> OwnedSpan<'static> {
        let last = self.speculation.mtp_guesses.len() - 1;
        let tokens = vec![self.speculation.mtp_guesses[last]];
        OwnedSpan { previous_row, ..self.mtp_span(cache, self.computed + last, tokens) }
    }

    /// A span that leaves out what the head has passed over. Its tokens keep their positions for RoPE.
    fn mtp_span(&self, cache: &PrefixCache, start: usize, tokens: Vec<u32>) -> OwnedSpan<'static> {
        let positions = start..start + tokens.len();
        let mut span = self.span(start, tokens);
        // The head's guesses follow what it has kept.
        let kept = start.min(self.computed);
        let (view, place) = cache.mtp_view(&span.block_table, kept);
        if place < kept {
            span.start -= kept - place;
            span.block_table = view;
            let as_text = || positions.map(|position| [position as u32; 3]).collect();
            span.coordinates.get_or_insert_with(as_text);
        }
        span
    }
}
