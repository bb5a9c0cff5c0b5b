//! Answers logits requests.

use ninfer_program::{Candidate, LogitsOutput, Select, Span};

use crate::math::{RowList, log_sum_exp};

pub(crate) fn select(op: &Select, spans: &[Span<'_>], buffers: &[RowList]) -> Vec<LogitsOutput> {
    let requests = spans.iter().flat_map(|span| span.logit_rows).zip(&buffers[op.logits.index()]);
    let outputs = requests.map(|(request, row)| {
        let mut logits = row[..op.vocab].to_vec();
        for &(token, amount) in request.logit_bias {
            logits[token as usize] += amount;
        }
        let logprob = |token| (f64::from(logits[token as usize]) - log_sum_exp(&logits)) as f32;
        LogitsOutput {
            candidates: best(&logits, request.top_k),
            target_logprob: request.target.map(logprob),
            logits: if request.all_logits { logits } else { Vec::new() },
        }
    });
    outputs.collect()
}

/// The `count` largest logits with their indices.
pub(crate) fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    let mut all: Vec<_> =
        (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit }).collect();
    if count < all.len() {
        all.select_nth_unstable_by(count, Candidate::by_rank);
        all = all[..count].to_vec();
    }
    all.sort_by(Candidate::by_rank);
    all
}
