//! Cuts a step into micro-batches, so that several stages can work on it at once.

use std::ops::Range;

use ninfer_program::{Op, Program, Span};

/// The fewest tokens that keep a card's matrix units busy.
const DENSE_TOKENS: usize = 256;
/// Each micro-batch reads nearly all experts, and gives each only a few of its tokens.
const EXPERT_TOKENS: usize = 512;
/// Each micro-batch brings all offloaded weights over the card's link again.
const OFFLOAD_TOKENS: usize = 1024;
/// Stages idle while the pipeline fills and drains, and with this many micro-batches each that is
/// less than a fifth of the time.
const MICRO_BATCHES_PER_STAGE: usize = 4;
/// Kernels work on tiles of tokens, so a micro-batch is a multiple of this where it can be.
const TILE_TOKENS: usize = 64;

/// Some of the tokens of one of a step's spans.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    /// The span's place in the step.
    pub(super) span: usize,
    pub(super) tokens: Range<usize>,
}

/// How steps are cut.
#[derive(Clone, Copy, Debug)]
pub(super) struct MicroBatching {
    /// A step is cut only if it has twice this many tokens.
    pub(super) least_tokens: usize,
    pub(super) stages: usize,
    /// Otherwise steps are cut only between spans.
    pub(super) cuts_spans: bool,
}

/// The fewest tokens in a micro-batch that `stage` runs without much loss.
pub(super) fn least_tokens(stage: &Program) -> usize {
    // Of an offloaded embedding table, only the tokens' own rows travel.
    let is_streamed = |&index: &usize| !matches!(stage.ops()[index], Op::Embed(_));
    if stage.offload().ops.iter().any(is_streamed) {
        OFFLOAD_TOKENS
    } else if stage.ops().iter().any(|op| matches!(op, Op::Experts(_))) {
        EXPERT_TOKENS
    } else {
        DENSE_TOKENS
    }
}

impl MicroBatching {
    /// The pieces of each micro-batch. End to end, they are the step's tokens in order.
    pub(super) fn cut(&self, spans: &[Span<'_>]) -> Vec<Vec<Piece>> {
        let size = self.size(spans.iter().map(|span| span.tokens.len()).sum());
        let mut batches: Vec<Vec<Piece>> = Vec::new();
        let mut room = 0;
        for (index, span) in spans.iter().enumerate() {
            let length = span.tokens.len();
            let mut start = 0;
            while start < length {
                if room == 0 {
                    batches.push(Vec::new());
                    room = size;
                }
                // Drafts stay with the token before them: one journal holds them all, and a span
                // cannot begin with one.
                let may_cut = self.cuts_spans && start + room < length - span.drafts;
                let end = if may_cut { start + room } else { length };
                let batch = batches.last_mut().expect("there is room in one");
                batch.push(Piece { span: index, tokens: start..end });
                room = room.saturating_sub(end - start);
                start = end;
            }
        }
        batches
    }

    /// The tokens in each micro-batch of a step of `tokens`, but for the last.
    fn size(&self, tokens: usize) -> usize {
        let count = (tokens / self.least_tokens).clamp(1, MICRO_BATCHES_PER_STAGE * self.stages);
        tokens.div_ceil(count).next_multiple_of(TILE_TOKENS.min(self.least_tokens))
    }
}
