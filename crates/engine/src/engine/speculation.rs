//! Speculative decoding: proposes the decoding sequences' next tokens, for the coming step to verify.

use std::sync::Arc;

use ninfer_program::{LogitsOutput, LogitsRequest, Pass, Program};

use super::Engine;
use crate::error::Error;
use crate::span::{self, OwnedSpan};

/// What proposes draft tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drafter {
    /// A look-up in the sequence's own text, which any model can use.
    Ngram,
    /// The model's own head for multi-token prediction.
    Mtp,
}

/// How to read the output of a program's MTP pass.
pub(super) struct MtpVocab {
    /// The token behind each of its logits, if they are only some of all.
    reduced_vocab: Option<Arc<[u32]>>,
}

impl MtpVocab {
    pub(super) fn of(program: &Program) -> Option<Self> {
        program.has_mtp_pass().then(|| Self { reduced_vocab: program.draft_tokens().cloned() })
    }

    /// `None` if a broken head has ranked nothing, or nonsense.
    fn best_token(&self, output: &LogitsOutput) -> Option<u32> {
        let best = output.candidates.first()?.token;
        match &self.reduced_vocab {
            Some(tokens) => tokens.get(best as usize).copied(),
            None => Some(best),
        }
    }
}

/// The spans of one MTP pass.
#[derive(Default)]
struct MtpBatch {
    spans: Vec<OwnedSpan<'static>>,
    rows: usize,
    proposers: Vec<Proposer>,
}

/// A sequence that gets a draft token from an MTP pass.
struct Proposer {
    /// Its place among the running sequences.
    index: usize,
    /// The row of the pass that the token comes from. The next pass goes on from its hidden state.
    row: usize,
}

impl MtpBatch {
    /// Adds a span whose output is not wanted. It only fills the head's KV cache.
    fn push(&mut self, span: OwnedSpan<'static>) {
        self.rows += span.tokens.len();
        self.spans.push(span);
    }

    /// Adds a span that gives the running sequence at `index` a draft token.
    fn push_proposing(&mut self, index: usize, mut span: OwnedSpan<'static>) {
        span.logit_rows.push(LogitsRequest { top_k: 1, ..LogitsRequest::default() });
        self.push(span);
        self.proposers.push(Proposer { index, row: self.rows - 1 });
    }
}

impl Engine {
    /// Verifies up to [`Capacity::drafts`](ninfer_program::Capacity::drafts) draft tokens beside each
    /// decoded token. Call it before the first request.
    pub fn speculate(&mut self, drafter: Drafter) -> Result<(), Error> {
        if drafter == Drafter::Mtp && self.mtp_vocab.is_none() {
            return Err(Error::NoMtpHead);
        }
        self.drafter = Some(drafter);
        Ok(())
    }

    /// Gives each decoding sequence its draft tokens, and pages for them.
    pub(super) fn propose_drafts(&mut self) -> Result<(), Error> {
        let Some(drafter) = self.drafter else { return Ok(()) };
        let mut wanted = self.scheduler.draft_budgets();
        // A sequence that the last step had no room for has proposals left.
        for sequence in &mut self.scheduler.running {
            sequence.speculation.proposed.clear();
        }
        let mut proposers = self.catch_up_mtp(&wanted)?;

        for (index, wanted) in wanted.iter_mut().enumerate().filter(|(_, wanted)| **wanted > 0) {
            *wanted = self.scheduler.allocate_for_drafts(index, *wanted);
            let sequence = &mut self.scheduler.running[index];
            match drafter {
                Drafter::Ngram => sequence.propose_from_ngrams(*wanted),
                Drafter::Mtp => sequence.speculation.proposed.truncate(*wanted),
            }
        }
        self.run_cache_copies()?;

        // Each further pass runs the head over its own last proposals.
        while !proposers.is_empty() {
            let mut batch = MtpBatch::default();
            for Proposer { index, row } in proposers {
                let sequence = &self.scheduler.running[index];
                if sequence.speculation.proposed.len() < wanted[index] {
                    batch.push_proposing(index, sequence.mtp_proposal_span(row));
                }
            }
            proposers = self.run_mtp(batch)?;
        }
        Ok(())
    }

    /// Runs the MTP head over what was kept of the last step, which also gives the first proposals.
    fn catch_up_mtp(&mut self, wanted: &[usize]) -> Result<Vec<Proposer>, Error> {
        let mut batch = MtpBatch::default();
        for (index, sequence) in self.scheduler.running.iter_mut().enumerate() {
            match sequence.take_mtp_catch_up() {
                Some(span) if wanted[index] > 0 => batch.push_proposing(index, span),
                Some(span) => batch.push(span),
                None => {}
            }
        }
        for span in self.scheduler.mtp_backlog.drain(..) {
            batch.push(span);
        }
        self.run_mtp(batch)
    }

    /// Adds a draft token to each of the batch's proposers, and returns them.
    fn run_mtp(&mut self, batch: MtpBatch) -> Result<Vec<Proposer>, Error> {
        if batch.spans.is_empty() {
            return Ok(Vec::new());
        }
        let head = self.mtp_vocab.as_ref().ok_or(Error::NoMtpHead)?;
        span::submit(&mut *self.executor, Pass::Mtp, &batch.spans)?;
        for (proposer, output) in batch.proposers.iter().zip(self.executor.collect()?) {
            let token = head.best_token(&output).filter(|&token| (token as usize) < self.vocab);
            // Any token will do in place of a bad one, since it is verified.
            self.scheduler.running[proposer.index].speculation.proposed.push(token.unwrap_or(0));
        }
        Ok(batch.proposers)
    }
}
