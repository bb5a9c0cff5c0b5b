//! One step's input and output.

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span<'a> {
    /// At least one token id.
    pub tokens: &'a [u32],
    /// The number of the sequence's tokens that came before. At 0, the state slot counts as zero
    /// whatever it holds.
    pub start: usize,
    /// Position `p` lives in page `block_table[p / PAGE_TOKENS]`. Spans may share pages that none of them
    /// writes. Positions past the span's end may hold stale values.
    pub block_table: &'a [u32],
    /// The sequence's state slot, which no other span of the step uses.
    pub slot: u32,
    /// Each token's time, height and width for RoPE, where they differ from its position.
    pub coordinates: Option<&'a [[u32; 3]]>,
    /// What to report after each of the span's last `logit_rows.len()` tokens.
    pub logit_rows: &'a [LogitsRequest<'a>],
    /// Rows for [`LoadEmbeds`](crate::LoadEmbeds), in rising order and without overlap.
    pub input_embeds: &'a [InputEmbeds<'a>],
    /// How many of the last tokens are drafts of speculative decoding; never the first. They get
    /// logits and KV as usual. Recurrent state cannot be undone, so they do not enter it yet: their
    /// inputs replace the slot's journal, and wait there.
    pub drafts: usize,
    /// How many of the previous span's drafts were accepted. They go from the journal into the
    /// slot's state before this span's tokens do, and `start` counts them.
    pub accepted: usize,
    /// The row of the previous step whose hidden state the span's first token takes, in
    /// [`GatherRows::PreviousHidden`](crate::GatherRows::PreviousHidden).
    pub previous_row: usize,
}

/// Embeddings that the host supplies for consecutive tokens of a span: transformers' `inputs_embeds`.
#[derive(Clone, Copy, Debug)]
pub struct InputEmbeds<'a> {
    /// The first of those tokens, counted from the span's first.
    pub first: usize,
    /// At least one row of [`input_embeds_width`](crate::Program::input_embeds_width) values.
    pub values: &'a [f32],
}

impl Span<'_> {
    /// The number of the sequence's tokens after this span.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// The RoPE coordinates of the span's token `index`.
    pub fn coordinate(&self, index: usize) -> [u32; 3] {
        self.coordinates.map_or([(self.start + index) as u32; 3], |all| all[index])
    }
}

/// What to report about the logits that follow one token.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogitsRequest<'a> {
    /// Amounts to add to some tokens' logits before anything is reported, in rising order of token.
    pub logit_bias: &'a [(u32, f32)],
    /// How many of the best tokens to rank: at most [`limits::TOP_K`](crate::limits::TOP_K).
    pub top_k: usize,
    /// A token whose log-probability is wanted.
    pub target: Option<u32>,
    /// Whether every logit is wanted.
    pub all_logits: bool,
}

/// A token and its logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token id.
    pub token: u32,
    /// Its logit, with any bias.
    pub logit: f32,
}

impl Candidate {
    /// Orders the best first, and the lower id first on a tie.
    pub fn by_rank(&self, other: &Self) -> std::cmp::Ordering {
        // Adding zero makes -0 and +0 tie.
        (other.logit + 0.0).total_cmp(&(self.logit + 0.0)).then(self.token.cmp(&other.token))
    }
}

/// The answer to one [`LogitsRequest`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogitsOutput {
    /// The best `top` tokens, or the whole vocabulary if that is smaller, [by
    /// rank](Candidate::by_rank).
    pub candidates: Vec<Candidate>,
    /// The natural logarithm of the target's probability, if the request had a target.
    pub target_logprob: Option<f32>,
    /// Every token's logit, with any bias, if the request asked for them, and otherwise empty.
    pub logits: Vec<f32>,
}
