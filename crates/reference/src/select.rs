//! Answers logits requests.

use ninfer_program::{Candidate, LogitsOutput, Select, Span};

use crate::math::RowList;

pub(crate) fn select(op: &Select, spans: &[Span<'_>], buffers: &[RowList]) -> Vec<LogitsOutput> {
    let requests = spans.iter().flat_map(|span| span.logit_rows).zip(&buffers[op.logits.index()]);
    requests.map(|(request, row)| request.answer(&row[..op.vocab])).collect()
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
