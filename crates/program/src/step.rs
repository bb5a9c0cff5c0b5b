//! One step's input and output.

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span<'a> {
    /// At least one token id.
    pub tokens: &'a [u32],
    /// The number of the sequence's tokens that came before. At 0, the state slot counts as zero
    /// whatever it holds.
    pub start: usize,
    /// Position `p` lives in page `pages[p / PAGE_TOKENS]`. Spans may share pages that none of them
    /// writes. Positions past the span's end may hold stale values.
    pub block_table: &'a [u32],
    /// The sequence's state slot, which no other span of the step uses.
    pub slot: u32,
    /// Each token's time, height and width for RoPE, where they differ from its position.
    pub coordinates: Option<&'a [[u32; 3]]>,
    /// What to report after each of the span's last `picks.len()` tokens.
    pub logit_rows: &'a [LogitsRequest<'a>],
    /// Rows for [`LoadEmbeds`](crate::LoadEmbeds), in rising order and without overlap.
    pub input_embeds: &'a [InputEmbeds<'a>],
    /// How many of the last tokens are tentative; never the first. They get outputs and KV as
    /// usual, but go to the slot's journal, which they replace, and not into its state.
    pub drafts: usize,
    /// How many of the journal's entries enter the slot's state before this span's tokens do.
    /// `start` counts them.
    pub accepted: usize,
    /// For [`GatherRows::PreviousHidden`](crate::GatherRows::PreviousHidden): the row of the previous step that the span's first token takes.
    pub previous_row: usize,
}

/// Rows that the host supplies for consecutive tokens of a span.
#[derive(Clone, Copy, Debug)]
pub struct InputEmbeds<'a> {
    /// The first of those tokens, counted from the span's first.
    pub first: usize,
    /// At least one row of [`given_width`](crate::Program::given_width) values.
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
    /// Its adjusted logit.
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
    /// The natural logarithm of the target's probability, if the pick had a target.
    pub target_logprob: Option<f32>,
    /// Every token's adjusted logit if the pick asked for them, and otherwise empty.
    pub logits: Vec<f32>,
}
