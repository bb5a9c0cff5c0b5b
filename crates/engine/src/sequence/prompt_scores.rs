//! The log-probabilities of a generating sequence's prompt.

use std::mem::take;
use std::ops::Range;

use ninfer_program::{LogitsOutput, LogitsRequest};

use crate::{Error, LogProbs, Prompt};

#[derive(Default)]
pub(crate) struct PromptScores {
    /// The positions whose logits are still wanted. It only shrinks, so a position that is run
    /// again after a pre-emption is not scored again.
    owed: Range<usize>,
    alternatives: usize,
    ready: Vec<LogProbs>,
}

impl PromptScores {
    pub(super) fn new(prompt: &Prompt<'_>) -> Self {
        let Some(alternatives) = prompt.prompt_log_probs else { return Self::default() };
        Self { owed: 0..prompt.tokens.len() - 1, alternatives, ready: Vec::new() }
    }

    /// The next position whose logits it needs.
    pub(super) fn next(&self) -> Option<usize> {
        self.owed.clone().next()
    }

    /// What to ask about a position, which `target` follows.
    pub(super) fn pick(&self, position: usize, target: u32) -> LogitsRequest<'static> {
        // A span's picks have no gaps, so they also cover tokens that were forced after the prompt.
        if self.owed.contains(&position) {
            LogProbs::pick(target, self.alternatives)
        } else {
            LogitsRequest::default()
        }
    }

    /// Takes the answer to the next [`pick`](Self::pick).
    pub(super) fn record(&mut self, answer: &LogitsOutput, target: u32) -> Result<(), Error> {
        if self.owed.next().is_some() {
            self.ready.push(LogProbs::of_answer(answer, target, self.alternatives)?);
        }
        Ok(())
    }

    pub(crate) fn take(&mut self) -> Vec<LogProbs> {
        take(&mut self.ready)
    }
}
