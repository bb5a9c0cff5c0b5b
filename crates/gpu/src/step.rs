//! The table of words that tells kernels about a step. kernels/opencl/step.h and
//! kernels/wgsl/lib/step.wgsl read it.
//!
//! It lists the tokens, the spans, the logits requests and each span's two block tables, in that order.

use ninfer_program::{Capacity, PAGE_TOKENS, Rows, Span};

const TOKEN_WORDS: usize = 6;
const SPAN_WORDS: usize = 10;
const REQUEST_WORDS: usize = 3;

/// What it takes to read the spans of a pass.
#[derive(Clone, Copy)]
pub(crate) struct PassInputs {
    /// The values in a row of input embeddings.
    pub(crate) embeds_width: usize,
    /// Whether spans have window tables.
    pub(crate) has_window: bool,
}

/// A step's spans, and the sizes that launches depend on.
pub(crate) struct StepTable<'a> {
    pub(crate) spans: &'a [Span<'a>],
    pub(crate) inputs: PassInputs,
    pub(crate) tokens: usize,
    pub(crate) logit_rows: usize,
    /// The pages of the longest sequence.
    pub(crate) most_pages: usize,
}

impl<'a> StepTable<'a> {
    pub(crate) fn most_words(capacity: &Capacity) -> usize {
        let spans = capacity.spans.saturating_mul(SPAN_WORDS + 2 * capacity.pages_per_span());
        spans.saturating_add(capacity.tokens * TOKEN_WORDS + capacity.logit_rows * REQUEST_WORDS)
    }

    pub(crate) fn new(spans: &'a [Span<'a>], inputs: PassInputs) -> Self {
        Self {
            spans,
            inputs,
            tokens: spans.iter().map(|span| span.tokens.len()).sum(),
            logit_rows: spans.iter().map(|span| span.logit_rows.len()).sum(),
            most_pages: spans.iter().map(page_count).max().unwrap_or(0),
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
        for (index, span) in self.spans.iter().enumerate() {
            self.push_tokens(span, self.tokens * TOKEN_WORDS + index * SPAN_WORDS, &mut words);
        }

        let mut first_row = 0;
        let mut accepted_before = 0;
        let mut table_start = self.requests_start() + self.logit_rows * REQUEST_WORDS;
        for span in self.spans {
            let [block_table, window_table] = self.tables(span);
            let fields: [usize; SPAN_WORDS] = [
                first_row,
                span.tokens.len(),
                span.start,
                span.slot as usize,
                table_start,
                table_start + block_table.len(),
                span.drafts,
                span.accepted,
                span.previous_row,
                accepted_before,
            ];
            words.extend(fields.map(|field| field as u32));
            first_row += span.tokens.len();
            accepted_before += span.accepted;
            table_start += block_table.len() + window_table.len();
        }

        let mut end_row = 0;
        for span in self.spans {
            end_row += span.tokens.len() as u32;
            for (index, request) in span.logit_rows.iter().enumerate() {
                let left = (span.logit_rows.len() - index) as u32;
                words.extend([end_row, left, request.target.unwrap_or(0)]);
            }
        }

        words.extend(self.spans.iter().flat_map(|span| self.tables(span)).flatten());
        words
    }

    /// Each token has its id, the word where its span is, its three coordinates, and the last position
    /// of the input embeddings that it is in, or else its own.
    fn push_tokens(&self, span: &Span<'_>, span_word: usize, words: &mut Vec<u32>) {
        let mut embeds = span.input_embeds.iter().peekable();
        let mut embeds_end = 0;
        for (index, &id) in span.tokens.iter().enumerate() {
            if let Some(begun) = embeds.next_if(|embeds| embeds.first == index) {
                embeds_end = index + begun.values.len() / self.inputs.embeds_width;
            }
            words.extend([id, span_word as u32]);
            words.extend(span.coordinate(index));
            words.push((span.start + embeds_end.max(index + 1) - 1) as u32);
        }
    }

    /// A pass without attention, or with only windows, may have no block table.
    fn tables(&self, span: &Span<'a>) -> [&'a [u32]; 2] {
        let pages = page_count(span);
        let window_pages = if self.inputs.has_window { pages } else { 0 };
        [&span.block_table[..pages.min(span.block_table.len())], &span.window_table[..window_pages]]
    }
}

fn page_count(span: &Span<'_>) -> usize {
    span.end().div_ceil(PAGE_TOKENS)
}
