//! The table of words that tells kernels about a step; kernels/opencl/step.h reads it.
//!
//! It lists the tokens, the spans, the logits requests and the block tables, in that order.

use ninfer_program::{Capacity, PAGE_TOKENS, Rows, Span};

const TOKEN_WORDS: usize = 5;
const SPAN_WORDS: usize = 9;
const REQUEST_WORDS: usize = 3;

/// A step's spans, and the sizes that launches depend on.
pub(crate) struct StepTable<'a> {
    pub(crate) spans: &'a [Span<'a>],
    pub(crate) tokens: usize,
    pub(crate) logit_rows: usize,
    /// The pages of the longest sequence.
    pub(crate) most_pages: usize,
}

impl<'a> StepTable<'a> {
    pub(crate) fn most_words(capacity: &Capacity) -> usize {
        let spans = capacity.spans.saturating_mul(SPAN_WORDS + capacity.pages_per_span());
        spans.saturating_add(capacity.tokens * TOKEN_WORDS + capacity.logit_rows * REQUEST_WORDS)
    }

    pub(crate) fn new(spans: &'a [Span<'a>]) -> Self {
        Self {
            spans,
            tokens: spans.iter().map(|span| span.tokens.len()).sum(),
            logit_rows: spans.iter().map(|span| span.logit_rows.len()).sum(),
            most_pages: spans.iter().map(|span| used_pages(span).len()).max().unwrap_or(0),
        }
    }

    pub(crate) fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Logits => self.logit_rows,
        }
    }

    /// The word where the logits requests are listed.
    pub(crate) fn requests_start(&self) -> usize {
        self.tokens * TOKEN_WORDS + self.spans.len() * SPAN_WORDS
    }

    pub(crate) fn words(&self) -> Vec<u32> {
        let mut words = Vec::new();
        let mut span_start = self.tokens * TOKEN_WORDS;
        for span in self.spans {
            for (index, &id) in span.tokens.iter().enumerate() {
                words.extend([id, span_start as u32]);
                words.extend(span.coordinate(index));
            }
            span_start += SPAN_WORDS;
        }

        let mut first_row = 0;
        let mut accepted_before = 0;
        let mut block_table = self.requests_start() + self.logit_rows * REQUEST_WORDS;
        for span in self.spans {
            let fields: [usize; SPAN_WORDS] = [
                first_row,
                span.tokens.len(),
                span.start,
                span.slot as usize,
                block_table,
                span.drafts,
                span.accepted,
                span.previous_row,
                accepted_before,
            ];
            words.extend(fields.map(|field| field as u32));
            first_row += span.tokens.len();
            accepted_before += span.accepted;
            block_table += used_pages(span).len();
        }

        let mut end_row = 0;
        for span in self.spans {
            end_row += span.tokens.len() as u32;
            for (index, request) in span.logit_rows.iter().enumerate() {
                let left = (span.logit_rows.len() - index) as u32;
                words.extend([end_row, left, request.target.unwrap_or(0)]);
            }
        }

        words.extend(self.spans.iter().flat_map(used_pages));
        words
    }
}

fn used_pages<'a>(span: &Span<'a>) -> &'a [u32] {
    &span.block_table[..span.end().div_ceil(PAGE_TOKENS)]
}
