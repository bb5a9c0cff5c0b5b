//! What a step reports about each row of logits, defined once for all back ends.
//!
//! [`LogitsRequest::answer`] is that definition. A back end with the logits in host memory calls it,
//! and one with kernels of its own is held to it.

mod draw;
mod mask;
mod owned;
mod ranking;
#[cfg(test)]
mod tests;
mod wide;

pub use draw::{Draw, DrawFailure, Repetition};
pub use mask::TokenMask;
pub use owned::OwnedLogitsRequest;
pub use ranking::Candidate;
pub use wide::WideCuts;

use self::ranking::Ranking;

/// What to report about the logits that follow one token. Only the draw is steered: all else is about
/// the model's own logits.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogitsRequest<'a> {
    /// How many of the best tokens to rank: at most [`limits::TOP_K`](crate::limits::TOP_K).
    pub top_k: usize,
    /// A token whose log-probability is wanted. A request with a draw has none.
    pub target: Option<u32>,
    /// Whether every logit is wanted.
    pub all_logits: bool,
    /// How to choose the next token, if one is wanted.
    pub draw: Option<Draw<'a>>,
}

/// The answer to one [`LogitsRequest`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogitsOutput {
    /// The best `top_k` tokens, or the whole vocabulary if that is smaller, [by
    /// rank](Candidate::by_rank).
    pub candidates: Vec<Candidate>,
    /// The natural logarithm of the target's probability, or of the drawn token's if the draw
    /// [wants it](Draw::wants_logprob).
    pub target_logprob: Option<f32>,
    /// The same for each candidate, if there is a `target_logprob`.
    pub candidate_logprobs: Vec<f32>,
    /// Every token's logit, if the request asked for them, and otherwise empty.
    pub logits: Vec<f32>,
    /// What came of the draw, if the request had one.
    pub drawn: Option<Result<u32, DrawFailure>>,
}

/// What turns a row's logits into log-probabilities.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    /// The largest logit.
    pub largest: f32,
    /// The sum of `exp(logit - largest)`.
    pub sum: f64,
}

impl Softmax {
    /// That of a whole row.
    pub fn of(logits: &[f32]) -> Self {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let sum = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        Self { largest, sum }
    }

    fn logprob(self, logit: f32) -> f32 {
        (f64::from(logit - self.largest) - self.sum.ln()) as f32
    }
}

impl LogitsRequest<'_> {
    /// Whether the output has a [`target_logprob`](LogitsOutput::target_logprob), unless a draw fails.
    pub fn wants_logprobs(&self) -> bool {
        self.target.is_some() || self.draw.is_some_and(|draw| draw.wants_logprob)
    }

    /// The output for a row that has one logit for each token.
    pub fn answer(&self, logits: &[f32]) -> LogitsOutput {
        self.answer_with(logits, Softmax::of)
    }

    /// The same, for a back end that has a faster way to the [`Softmax`].
    pub fn answer_with(
        &self,
        logits: &[f32],
        softmax: impl FnOnce(&[f32]) -> Softmax,
    ) -> LogitsOutput {
        let mut output = LogitsOutput {
            candidates: Ranking::of(logits, self.top_k),
            logits: if self.all_logits { logits.to_vec() } else { Vec::new() },
            drawn: self.draw.map(|draw| draw.choose(logits)),
            ..LogitsOutput::default()
        };
        let target = self.target.or(output.drawn.and_then(Result::ok));
        if let Some(token) = target.filter(|_| self.wants_logprobs()) {
            output.set_logprobs(softmax(logits), logits[token as usize]);
        }
        output
    }
}

impl LogitsOutput {
    /// Gives the target and the candidates their logprobs. Clients tell that a token was the likeliest
    /// by its logprob's equalling the first candidate's, so both must round alike.
    pub fn set_logprobs(&mut self, softmax: Softmax, target_logit: f32) {
        self.target_logprob = Some(softmax.logprob(target_logit));
        self.candidate_logprobs =
            self.candidates.iter().map(|candidate| softmax.logprob(candidate.logit)).collect();
    }
}
