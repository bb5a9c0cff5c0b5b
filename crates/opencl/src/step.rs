//! The table of words that tells kernels about a step; kernels/opencl/step.h reads it.

use ninfer_program::{Capacity, PAGE_TOKENS, Rows, Span};

const TOKEN_WORDS: usize = 5;
const SPAN_WORDS: usize = 9;
const PICK_WORDS: usize = 3;

/// The sizes that launches depend on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) tokens: usize,
    pub(crate) spans: usize,
    pub(crate) picks: usize,
    /// The pages of the longest sequence.
    pub(crate) most_pages: usize,
    /// The word where the picks are listed.
    pub(crate) picks_start: usize,
}

pub(crate) fn most_words(capacity: &Capacity) -> usize {
    let spans = capacity.spans.saturating_mul(SPAN_WORDS + capacity.pages_per_span());
    spans.saturating_add(capacity.tokens * TOKEN_WORDS + capacity.logit_rows * PICK_WORDS)
}

impl Step {
    /// Fills `table` with the tokens, the spans, the picks and the pages, in that order.
    pub(crate) fn new(spans: &[Span<'_>], table: &mut Vec<u32>) -> Self {
        let pages = |span: &Span<'_>| span.end().div_ceil(PAGE_TOKENS);
        let tokens = spans.iter().map(|span| span.tokens.len()).sum();
        let picks = spans.iter().map(|span| span.logit_rows.len()).sum();
        let spans_start = tokens * TOKEN_WORDS;
        let picks_start = spans_start + spans.len() * SPAN_WORDS;

        table.clear();
        for (span, place) in spans.iter().zip((spans_start as u32..).step_by(SPAN_WORDS)) {
            for (index, &id) in span.tokens.iter().enumerate() {
                table.extend([id, place].into_iter().chain(span.coordinate(index)));
            }
        }
        let (mut row, mut accepted, mut pages_start) = (0, 0, picks_start + picks * PICK_WORDS);
        let mut picked = Vec::new();
        for span in spans {
            let words = [row, span.tokens.len(), span.start, span.slot as usize, pages_start];
            let drafting = [span.drafts, span.accepted, span.previous_row, accepted];
            table.extend(words.into_iter().chain(drafting).map(|word| word as u32));
            row += span.tokens.len();
            accepted += span.accepted;
            pages_start += pages(span);
            for (left, pick) in (1..=span.logit_rows.len() as u32).rev().zip(span.logit_rows) {
                picked.extend([row as u32, left, pick.target.unwrap_or(0)]);
            }
        }
        table.extend(picked);
        table.extend(spans.iter().flat_map(|span| &span.block_table[..pages(span)]));

        let most_pages = spans.iter().map(pages).max().unwrap_or(0);
        Self { tokens, spans: spans.len(), picks, most_pages, picks_start }
    }

    pub(crate) fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Logits => self.picks,
        }
    }
}
