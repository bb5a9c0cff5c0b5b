//! The logprobs of a generating sequence's prompt.

use std::mem::take;
use std::ops::Range;

use ninfer_program::{LogitsOutput, LogitsRequest};

use crate::error::Error;
use crate::request::SequenceRequest;
use crate::sampling::Logprobs;

#[derive(Default)]
pub(crate) struct PromptLogprobs {
    /// The positions whose logits are still wanted. It only shrinks, so a position that is run
    /// again after a pre-emption is not scored again.
    unscored: Range<usize>,
    alternatives: usize,
    ready: Vec<Logprobs>,
}

impl PromptLogprobs {
    pub(super) fn new(request: &SequenceRequest) -> Self {
        let Some(alternatives) = request.prompt_logprobs else { return Self::default() };
        Self { unscored: 0..request.prompt.tokens.len() - 1, alternatives, ready: Vec::new() }
    }

    /// The next position whose logits it needs.
    pub(super) fn next_position(&self) -> Option<usize> {
        self.unscored.clone().next()
    }

    /// What to ask about a position, which `target` follows.
    pub(super) fn logits_request(&self, position: usize, target: u32) -> LogitsRequest<'static> {
        // A span's rows of logits have no gaps, so they also cover tokens that were forced after the
        // prompt. Nothing is asked about those.
        if self.unscored.contains(&position) {
            LogitsRequest {
                target: Some(target),
                top_k: self.alternatives,
                ..LogitsRequest::default()
            }
        } else {
            LogitsRequest::default()
        }
    }

    /// Takes the output for the next [`logits_request`](Self::logits_request).
    pub(super) fn record(&mut self, output: &LogitsOutput) -> Result<(), Error> {
        if self.unscored.next().is_some() {
            self.ready.push(Logprobs::of_output(output)?);
        }
        Ok(())
    }

    pub(crate) fn take(&mut self) -> Vec<Logprobs> {
        take(&mut self.ready)
    }
}
