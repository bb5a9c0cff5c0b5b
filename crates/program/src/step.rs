//! One step's input and output, and the checks that let back ends trust it.

use crate::error::require;
use crate::{Capacity, Error, PAGE_TOKENS, Program, limits};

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
    pub pages: &'a [u32],
    /// The sequence's state slot, which no other span of the step uses.
    pub slot: u32,
    /// Each token's time, height and width for RoPE, where they differ from its position.
    pub coordinates: Option<&'a [[u32; 3]]>,
    /// What to report after each of the span's last `picks.len()` tokens.
    pub picks: &'a [Pick<'a>],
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
pub struct Pick<'a> {
    /// Amounts to add to some tokens' logits before anything is reported, in rising order of token.
    pub adjustments: &'a [(u32, f32)],
    /// How many of the best tokens to rank: at most [`limits::TOP`].
    pub top: usize,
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

/// The answer to one [`Pick`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// The best `top` tokens, or the whole vocabulary if that is smaller, [by
    /// rank](Candidate::by_rank).
    pub candidates: Vec<Candidate>,
    /// The natural logarithm of the target's probability, if the pick had a target.
    pub target_log_prob: Option<f32>,
    /// Every token's adjusted logit if the pick asked for them, and otherwise empty.
    pub logits: Vec<f32>,
}

/// The bounds of one loaded program. Every executor checks each step against them before it
/// indexes anything.
#[derive(Clone, Copy, Debug)]
pub struct StepRules {
    capacity: Capacity,
    embedded: usize,
    vocab: usize,
}

impl StepRules {
    /// The rules for `program` when it is loaded with `capacity`.
    pub fn new(program: &Program, capacity: &Capacity) -> Self {
        Self { capacity: *capacity, embedded: program.embedded_tokens(), vocab: program.vocab() }
    }

    /// Refuses a step that is empty, too large, or names anything out of range.
    pub fn check(&self, spans: &[Span<'_>]) -> Result<(), Error> {
        let tokens: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let picks: usize = spans.iter().map(|span| span.picks.len()).sum();
        require!(Step, !spans.is_empty(), "it has no spans");
        for (what, count, most) in [
            ("spans", spans.len(), self.capacity.spans),
            ("tokens", tokens, self.capacity.tokens),
            ("picks", picks, self.capacity.picks),
        ] {
            require!(Step, count <= most, "{count} {what}, with room for {most}");
        }
        for (index, span) in spans.iter().enumerate() {
            self.check_span(span)?;
            let shared = spans[..index].iter().any(|earlier| earlier.slot == span.slot);
            require!(Step, !shared, "two spans use slot {}", span.slot);
        }
        self.check_written_pages(spans)
    }

    /// Refuses a slot number that is out of range.
    pub fn check_slot(&self, slot: u32) -> Result<(), Error> {
        let slots = self.capacity.slots;
        require!(Step, (slot as usize) < slots, "slot {slot} of {slots}");
        Ok(())
    }

    fn check_span(&self, span: &Span<'_>) -> Result<(), Error> {
        let Capacity { context, pages, .. } = self.capacity;
        let length = span.tokens.len();
        require!(Step, length > 0, "a span has no tokens");
        require!(Step, span.start.saturating_add(length) <= context, "a span ends past {context}");
        require!(Step, span.picks.len() <= length, "a span has more picks than tokens");
        let located = span.coordinates.is_none_or(|all| all.len() == length);
        require!(Step, located, "a span's coordinates and tokens differ in number");
        let known = span.tokens.iter().all(|&token| (token as usize) < self.embedded);
        require!(Step, known, "a token is past the model's {} embeddings", self.embedded);
        require!(Step, span.end() <= span.pages.len() * PAGE_TOKENS, "a span has too few pages");
        let listed = span.pages.len() <= self.capacity.pages_per_span();
        require!(Step, listed, "a span has more pages than the context needs");
        let present = span.pages.iter().all(|&page| (page as usize) < pages);
        require!(Step, present, "a page is past the pool of {pages}");
        self.check_slot(span.slot)?;
        span.picks.iter().try_for_each(|pick| self.check_pick(pick))
    }

    fn check_pick(&self, pick: &Pick<'_>) -> Result<(), Error> {
        require!(Step, pick.top <= limits::TOP, "top {} is past {}", pick.top, limits::TOP);
        let rising = pick.adjustments.is_sorted_by(|a, b| a.0 < b.0);
        require!(Step, rising, "adjustments are not in rising order of token");
        let highest = pick.adjustments.last().map(|&(token, _)| token).max(pick.target);
        let known = highest.is_none_or(|token| (token as usize) < self.vocab);
        require!(Step, known, "a pick names a token past the vocabulary of {}", self.vocab);
        Ok(())
    }

    /// Back ends write pages in parallel, so a written page must have no other use in the step.
    fn check_written_pages(&self, spans: &[Span<'_>]) -> Result<(), Error> {
        let first_written = |span: &Span<'_>| span.start / PAGE_TOKENS;
        let mut written: Vec<u32> = spans
            .iter()
            .flat_map(|span| &span.pages[first_written(span)..span.end().div_ceil(PAGE_TOKENS)])
            .copied()
            .collect();
        written.sort_unstable();
        let mut read = spans.iter().flat_map(|span| &span.pages[..first_written(span)]);
        let exclusive = written.is_sorted_by(|a, b| a < b)
            && read.all(|page| written.binary_search(page).is_err());
        require!(Step, exclusive, "a page that is written is also used elsewhere");
        Ok(())
    }
}
