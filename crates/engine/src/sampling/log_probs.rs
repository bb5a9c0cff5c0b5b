//! What the model itself thought of a token.

use ninfer_program::{Candidate, LogitsOutput, LogitsRequest, limits};

use super::rank::{all, rank};
use crate::Error;

/// What the model itself thought of one token, before any penalty, bias or restriction.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogProbs {
    /// The log-probability of the token that was drawn, or that the prompt has there.
    pub drawn: f32,
    /// The likeliest tokens with theirs, best first.
    pub top: Vec<(u32, f32)>,
}

impl LogProbs {
    pub(super) fn of_logits(logits: &[f32], token: u32, count: usize) -> Result<Self, Error> {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        let of = |logit: f32| logit - largest - sum.ln() as f32;
        Self::new(of(logits[token as usize]), &rank(all(logits), count), of)
    }

    /// What to ask the back end about a token that is known beforehand. It does the arithmetic, but
    /// the alternatives' log-probabilities follow only from the token's logit, which it reports
    /// only among all.
    pub(crate) fn pick(token: u32, count: usize) -> LogitsRequest<'static> {
        let top = if count <= limits::TOP_K { count } else { 0 };
        LogitsRequest {
            target: Some(token),
            top_k: top,
            all_logits: count > 0,
            ..LogitsRequest::default()
        }
    }

    /// Reads the answer to [`pick`](Self::pick).
    pub(crate) fn of_answer(
        answer: &LogitsOutput,
        token: u32,
        count: usize,
    ) -> Result<Self, Error> {
        let LogitsOutput { candidates, target_logprob: target_log_prob, logits } = answer;
        if count > limits::TOP_K {
            return Self::of_logits(logits, token, count);
        }
        let unanswered = || ninfer_program::Error::Step("a pick's target got no answer".into());
        let drawn = target_log_prob.ok_or_else(unanswered)?;
        // Clients tell that a token was the likeliest by its equalling the first alternative, so
        // both must round alike.
        let of = |logit: f32| drawn + (logit - logits[token as usize]);
        Self::new(drawn, candidates, of)
    }

    fn new(drawn: f32, best: &[Candidate], of: impl Fn(f32) -> f32) -> Result<Self, Error> {
        if !drawn.is_finite() {
            return Err(Error::NotFinite);
        }
        // Rounding can carry a certain token past zero.
        let possible = best.iter().filter(|best| best.logit.is_finite());
        let top = possible.map(|best| (best.token, of(best.logit).min(0.0)));
        Ok(Self { drawn: drawn.min(0.0), top: top.collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_tokens_alternatives_have_their_own_log_probabilities() {
        // Token `t` has a chance of `t + 1` in 5050.
        let exact = |token: u32| ((token + 1) as f32 / 5050.0).ln();
        let logits: Vec<f32> = (0..100).map(|token| exact(token) + 7.0).collect();
        for count in [0, 1, 5, 70] {
            for token in [3, 99] {
                let pick = LogProbs::pick(token, count);
                let answer = LogitsOutput {
                    candidates: rank(all(&logits), pick.top_k),
                    target_logprob: pick.target.map(exact),
                    logits: if pick.all_logits { logits.clone() } else { Vec::new() },
                };
                let LogProbs { drawn, top } = LogProbs::of_answer(&answer, token, count).unwrap();
                assert!((drawn - exact(token)).abs() < 1e-5);
                assert!(top.iter().map(|best| best.0).eq((0..100).rev().take(count)));
                assert!(top.iter().all(|&(best, found)| (found - exact(best)).abs() < 1e-5));
                assert!(top.iter().all(|&(best, found)| (best == token) == (found == drawn)));
            }
        }
    }
}
