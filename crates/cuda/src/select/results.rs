//! Reads what the kernels report. `Parameters` of kernels/cuda/select/select.cuh lists it.

use ninfer_program::{Candidate, Draw, DrawFailure, LogitsOutput, LogitsRequest, Softmax, limits};

/// The largest logit, the sum of exponentials and the target's logit.
const SUMMARY: usize = 3;
/// The most results of one record.
pub(crate) const MAX_RESULTS: usize = SUMMARY + 3 * limits::TOP_K;

/// What one record has asked for.
pub(super) struct WantedResults {
    pub(super) row: usize,
    top_k: usize,
    wants_logprobs: bool,
    draw: Option<Draw<'static>>,
}

impl WantedResults {
    pub(super) fn new(row: usize, request: &LogitsRequest<'_>) -> Self {
        let draw = request.draw.map(|draw| draw.unsteered());
        Self { row, top_k: request.top_k, wants_logprobs: request.wants_logprobs(), draw }
    }

    /// How many tokens its draw gets back. The card ends a wide draw itself.
    pub(super) fn ranked(&self) -> usize {
        self.draw.map_or(0, |draw| draw.ranked_count().unwrap_or(1))
    }

    pub(super) fn count(&self) -> usize {
        SUMMARY + self.top_k + self.ranked() * (1 + usize::from(self.wants_logprobs))
    }

    /// Each result is its low word and its high word.
    pub(super) fn read(&self, results: &[[u32; 2]]) -> LogitsOutput {
        let value = |[_, high]: [u32; 2]| f32::from_bits(high);
        let [largest, sum, target_logit] = [0, 1, 2].map(|index| value(results[index]));
        let (best, rest) = results[SUMMARY..].split_at(self.top_k);
        let (steered, unsteered_logits) = rest.split_at(self.ranked());
        let mut output = LogitsOutput { candidates: candidates(best), ..LogitsOutput::default() };

        let mut target_logit = self.wants_logprobs.then_some(target_logit);
        if let Some(draw) = &self.draw {
            let steered = candidates(steered);
            // With one candidate, any draw takes that.
            let drawn = if largest.is_finite() {
                draw.choose_ranked(&steered)
            } else {
                Err(DrawFailure::NotFinite)
            };
            let place = steered.iter().position(|candidate| Ok(candidate.token) == drawn);
            target_logit = place.and_then(|place| unsteered_logits.get(place)).copied().map(value);
            output.drawn = Some(drawn);
        }
        if let Some(logit) = target_logit {
            output.set_logprobs(Softmax { largest, sum: sum.into() }, logit);
        }
        output
    }
}

/// A key without a high word stands for no candidate.
fn candidates(keys: &[[u32; 2]]) -> Vec<Candidate> {
    let present = keys.iter().take_while(|[_, high]| *high != 0);
    present
        .map(|&[low, high]| Candidate::from_key(u64::from(high) << 32 | u64::from(low)))
        .collect()
}
