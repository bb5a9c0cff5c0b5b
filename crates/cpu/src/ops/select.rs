//! Answers logits requests.

use ninfer_program::{Candidate, LogitsOutput, LogitsRequest, Select, Softmax};

use super::OpContext;
use crate::activations::OutputRows;
use crate::memory::SharedSlice;
use crate::simd::{LANES, Math, Simd, kernel};

pub(crate) fn select<S: Simd>(op: &Select, context: OpContext<'_, S>) -> Vec<LogitsOutput> {
    let OpContext { s, pool, step, output, width, .. } = context;
    let requests: Vec<&LogitsRequest<'_>> =
        step.spans.iter().flat_map(|(_, span)| span.logit_rows).collect();
    let mut outputs = vec![LogitsOutput::default(); requests.len()];
    let logits = OutputRows::new(output, width);
    let answers = SharedSlice::new(&mut outputs);
    pool.run(requests.len(), &|row, _| {
        // SAFETY: each row belongs to one task.
        let logits = unsafe { logits.part(row, 0..op.vocab) };
        // SAFETY: so does its answer.
        let answer = unsafe { answers.nth(row, 1) };
        answer[0] = requests[row].answer_with(logits, |logits| softmax(s, logits));
    });
    outputs
}

/// Fills `best`, which is no longer than `logits`, with the largest in order.
pub(super) fn rank<S: Simd>(s: S, logits: &[f32], best: &mut [Candidate]) {
    let Some(last) = best.len().checked_sub(1) else { return };
    for (token, (best, &logit)) in (0..).zip(best.iter_mut().zip(logits)) {
        *best = Candidate { token, logit };
    }
    best.sort_unstable_by(Candidate::by_rank);
    kernel!(s, {
        for at in (best.len()..logits.len()).step_by(LANES) {
            // A later token never wins a tie, and soon few vectors hold anything better.
            if s.largest(s.read(logits, at)) <= best[last].logit {
                continue;
            }
            for (token, &logit) in (at as u32..).zip(logits[at..].iter().take(LANES)) {
                if logit > best[last].logit {
                    let place = best.partition_point(|other| other.logit >= logit).min(last);
                    best.copy_within(place..last, place + 1);
                    best[place] = Candidate { token, logit };
                }
            }
        }
    });
}

fn softmax<S: Simd>(s: S, logits: &[f32]) -> Softmax {
    kernel!(s, {
        let (vectors, rest) = logits.as_chunks::<LANES>();
        let mut most = s.splat(rest.iter().copied().fold(f32::NEG_INFINITY, f32::max));
        for vector in vectors {
            most = s.max(most, s.load(vector));
        }
        let most = s.largest(most);
        let mut total: f64 = rest.iter().map(|logit| f64::from(logit - most).exp()).sum();
        // Short runs keep small terms from vanishing beside a large sum.
        for run in vectors.chunks(64) {
            let mut sum = s.zero();
            for vector in run {
                sum = s.add(sum, s.exp(s.sub(s.load(vector), s.splat(most))));
            }
            total += f64::from(s.total(sum));
        }
        Softmax { largest: most, sum: total }
    })
}
