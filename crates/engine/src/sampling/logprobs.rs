//! Logprobs: the natural logarithms of the probabilities that the model gave some tokens.

use ninfer_program::{Candidate, LogitsOutput, LogitsRequest, limits};

use super::rank::{all, rank};
use crate::error::Error;

/// The model's own logprobs at one position, before any penalty, bias or mask.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logprobs {
    /// That of the token that was drawn, or that the prompt has there.
    pub chosen: f32,
    /// The likeliest tokens with theirs, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(super) fn of_logits(logits: &[f32], token: u32, count: usize) -> Result<Self, Error> {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        let of = |logit: f32| logit - largest - sum.ln() as f32;
        Self::new(of(logits[token as usize]), &rank(all(logits), count), of)
    }

    /// What to ask the back end about a token that is known beforehand. The back end gives that
    /// token's logprob. The alternatives' follow from their logits and the token's own, and the only
    /// way to get the token's own is to ask for all.
    pub(crate) fn logits_request(token: u32, count: usize) -> LogitsRequest<'static> {
        let top_k = if count <= limits::TOP_K { count } else { 0 };
        LogitsRequest {
            target: Some(token),
            top_k,
            all_logits: count > 0,
            ..LogitsRequest::default()
        }
    }

    /// Reads the output for [`logits_request`](Self::logits_request).
    pub(crate) fn of_output(
        output: &LogitsOutput,
        token: u32,
        count: usize,
    ) -> Result<Self, Error> {
        let LogitsOutput { candidates, target_logprob, logits } = output;
        if count > limits::TOP_K {
            return Self::of_logits(logits, token, count);
        }
        let unanswered = || ninfer_program::Error::Step("a target token got no logprob".into());
        let chosen = target_logprob.ok_or_else(unanswered)?;
        // Clients tell that a token was the likeliest by its equalling the first alternative, so
        // both must round alike.
        let of = |logit: f32| chosen + (logit - logits[token as usize]);
        Self::new(chosen, candidates, of)
    }

    fn new(chosen: f32, best: &[Candidate], of: impl Fn(f32) -> f32) -> Result<Self, Error> {
        if !chosen.is_finite() {
            return Err(Error::NotFinite);
        }
        // Rounding can carry a certain token past zero.
        let possible = best.iter().filter(|best| best.logit.is_finite());
        let top = possible.map(|best| (best.token, of(best.logit).min(0.0)));
        Ok(Self { chosen: chosen.min(0.0), top: top.collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_tokens_alternatives_have_their_own_logprobs() {
        // Token `t` has a chance of `t + 1` in 5050.
        let exact = |token: u32| ((token + 1) as f32 / 5050.0).ln();
        let logits: Vec<f32> = (0..100).map(|token| exact(token) + 7.0).collect();
        for count in [0, 1, 5, 70] {
            for token in [3, 99] {
                let request = Logprobs::logits_request(token, count);
                let output = LogitsOutput {
                    candidates: rank(all(&logits), request.top_k),
                    target_logprob: request.target.map(exact),
                    logits: if request.all_logits { logits.clone() } else { Vec::new() },
                };
                let Logprobs { chosen, top } = Logprobs::of_output(&output, token, count).unwrap();
                assert!((chosen - exact(token)).abs() < 1e-5);
                assert!(top.iter().map(|best| best.0).eq((0..100).rev().take(count)));
                assert!(top.iter().all(|&(best, found)| (found - exact(best)).abs() < 1e-5));
                assert!(top.iter().all(|&(best, found)| (best == token) == (found == chosen)));
            }
        }
    }
}
