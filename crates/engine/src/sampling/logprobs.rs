//! Logprobs: the natural logarithms of the probabilities that the model gave some tokens.

use ninfer_program::LogitsOutput;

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
    /// Reads the output for a request that wants logprobs.
    pub(crate) fn of_output(output: &LogitsOutput) -> Result<Self, Error> {
        let unanswered = || ninfer_program::Error::Step("a token got no logprob".into());
        let chosen = output.target_logprob.ok_or_else(unanswered)?;
        if !chosen.is_finite() {
            return Err(Error::NotFinite);
        }
        let best = output.candidates.iter().zip(&output.candidate_logprobs);
        let possible = best.filter(|(_, logprob)| logprob.is_finite());
        // Rounding can carry a certain token past zero.
        let top = possible.map(|(best, logprob)| (best.token, logprob.min(0.0)));
        Ok(Self { chosen: chosen.min(0.0), top: top.collect() })
    }
}
