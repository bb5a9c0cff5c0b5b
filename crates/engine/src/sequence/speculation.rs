//! A sequence's draft tokens: proposed, verified in one step, and then accepted one at a time.
//!
//! A token is drawn exactly as it would be without speculative decoding, from the seed and its
//! position. A draft is accepted if it is that token, and the logits that were computed after it then
//! serve the next draw. So drafts change the speed and never the distribution, whatever steers the
//! draws.

use std::collections::VecDeque;
use std::ops::AddAssign;

use ninfer_program::LogitsOutput;

use super::{Activity, Sequence};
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
    ngrams: Ngrams,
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
    /// How many draft tokens could follow its next step's one token; none unless it is decoding.
    pub(crate) fn room_for_drafts(&self, context: usize) -> usize {
        let length = self.content.len();
        let is_generating = matches!(self.activity, Activity::Generating(_));
        let is_decoding = is_generating && self.computed + 1 == length;
        if is_decoding { context.saturating_sub(length + 1) } else { 0 }
    }

    pub(crate) fn propose_from_ngrams(&mut self, most: usize) {
        self.speculation.proposed = self.speculation.ngrams.propose(self.content.keys(), most);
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
    pub(crate) fn take_mtp_catch_up(&mut self) -> Option<OwnedSpan<'static>> {
        let MtpCatchUp { start, previous_row } = self.speculation.mtp_catch_up.take()?;
        let following = start + 1..self.content.len().min(self.computed + 1);
        let tokens = self.content.tokens().get(following.clone()).filter(|it| !it.is_empty())?;
        Some(OwnedSpan {
            input_embeds: self.content.embeds(following),
            previous_row,
            ..self.span(start, tokens.to_vec())
        })
    }

    /// Whether the MTP head is further behind than a decode step could have left it.
    pub(crate) fn mtp_has_prompt_to_read(&self) -> bool {
        let catch_up = self.speculation.mtp_catch_up.as_ref();
        catch_up.is_some_and(|it| self.computed > it.start + 1 + ninfer_program::limits::DRAFTS)
    }

    /// The MTP head's span over its own last proposal, which came from `previous_row`.
    pub(crate) fn mtp_proposal_span(&self, previous_row: usize) -> OwnedSpan<'static> {
        let last = self.speculation.proposed.len() - 1;
        let tokens = vec![self.speculation.proposed[last]];
        OwnedSpan { previous_row, ..self.span(self.computed + last, tokens) }
    }
}
