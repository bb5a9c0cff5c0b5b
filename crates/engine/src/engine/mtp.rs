//! The passes of the MTP head: one over what the last step kept, and one more for each further guess.

use std::sync::Arc;

use ninfer_program::{LogitsOutput, LogitsRequest, Pass, Program};

use super::Engine;
use crate::error::Error;
use crate::sequence::MtpReading;
use crate::span::{self, OwnedSpan};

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
pub(super) struct MtpBatch {
    spans: Vec<OwnedSpan<'static>>,
    rows: usize,
    guessers: Vec<Guesser>,
    /// Whether any span is a chunk of a prompt.
    pub(super) has_prompt: bool,
}

/// A sequence that gets a guess from an MTP pass.
pub(super) struct Guesser {
    /// Its place among the running sequences.
    pub(super) index: usize,
    /// The row of the pass that the guess comes from. The next pass goes on from its hidden state.
    row: usize,
}

impl MtpBatch {
    /// Adds a span. It only fills the head's KV cache, unless it guesses for a running sequence.
    fn push(&mut self, mut span: OwnedSpan<'static>, guesser: Option<usize>) {
        self.rows += span.tokens.len();
        if let Some(index) = guesser {
            span.logit_rows.push(LogitsRequest { top_k: 1, ..LogitsRequest::default() });
            self.guessers.push(Guesser { index, row: self.rows - 1 });
        }
        self.spans.push(span);
    }
}

impl Engine {
    /// The pass over what was kept of the last step. The spans that `reads` refuses are passed over
    /// for good. It makes a first guess for the running sequences that `wants_guess` names.
    pub(super) fn catch_up_batch(
        &mut self,
        reads: impl Fn(&MtpReading) -> bool,
        wants_guess: impl Fn(usize) -> bool,
    ) -> MtpBatch {
        let scheduler = &mut self.scheduler;
        let running = scheduler.running.iter_mut().enumerate().filter_map(|(index, sequence)| {
            let reading = sequence.take_mtp_catch_up(&scheduler.cache)?;
            Some((reading, wants_guess(index).then_some(index)))
        });
        let ended = scheduler.mtp_backlog.drain(..).map(|reading| (reading, None));
        let mut batch = MtpBatch::default();
        for (reading, guesser) in running.chain(ended).filter(|(reading, _)| reads(reading)) {
            batch.has_prompt |= reading.prompt_left.is_some();
            batch.push(reading.span, guesser);
        }
        for span in &batch.spans {
            scheduler
                .cache
                .record_mtp(&span.block_table, span.start..span.start + span.tokens.len());
        }
        batch
    }

    /// The pass over the head's own last guesses.
    pub(super) fn next_guess_batch(&self, guessers: &[Guesser]) -> MtpBatch {
        let mut batch = MtpBatch::default();
        for &Guesser { index, row } in guessers {
            let span = self.scheduler.running[index].mtp_guess_span(&self.scheduler.cache, row);
            batch.push(span, Some(index));
        }
        batch
    }

    /// Adds a guess to each of the batch's guessers, and returns them.
    pub(super) fn run_mtp(&mut self, batch: MtpBatch) -> Result<Vec<Guesser>, Error> {
        if batch.spans.is_empty() {
            return Ok(Vec::new());
        }
        let head = self.mtp_vocab.as_ref().ok_or(Error::NoMtpHead)?;
        span::submit(&mut *self.executor, Pass::Mtp, &batch.spans)?;
        for (guesser, output) in batch.guessers.iter().zip(self.executor.collect()?) {
            let token = head.best_token(&output).filter(|&token| (token as usize) < self.vocab);
            // Any token will do in place of a bad one, since it is verified.
            self.scheduler.running[guesser.index].speculation.mtp_guesses.push(token.unwrap_or(0));
        }
        Ok(batch.guessers)
    }
}
