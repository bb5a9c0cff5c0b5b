//! Which kernel attends for each span, and the tiles of queries that it is launched for.

use std::ops::Range;

use ninfer_program::Span;

use crate::launch::KernelId;
use crate::plan::DevicePlan;
use crate::step::StepTable;
use crate::{HeadShape, Kernel};

/// A kernel, and the queries in its tile.
type Attend = (KernelId, usize);

#[derive(Clone, Copy)]
pub(super) struct QueryTiling {
    /// The queries that a token has for one KV head.
    gqa_ratio: usize,
    short: Attend,
    long: Option<Attend>,
}

impl QueryTiling {
    pub(super) fn new(plan: &mut DevicePlan<'_>, heads: HeadShape, gqa_ratio: usize) -> Self {
        let most_queries = plan.capacity.tokens * gqa_ratio;
        let long = plan.device.long_query_tile(heads).filter(|&tile| fills(most_queries, tile));
        let mut attend = |queries| (plan.kernel(Kernel::Attend(heads, queries)), queries);
        Self { gqa_ratio, short: attend(HeadShape::QUERIES), long: long.map(attend) }
    }

    fn attend(&self, span: &Span<'_>) -> Attend {
        let queries = span.tokens.len() * self.gqa_ratio;
        self.long.filter(|&(_, tile)| fills(queries, tile)).unwrap_or(self.short)
    }

    fn span_tiles(&self, span: &Span<'_>) -> usize {
        (span.tokens.len() * self.gqa_ratio).div_ceil(self.attend(span).1)
    }

    /// The tiles of a step that have queries, for one KV head.
    pub(super) fn count(&self, step: &StepTable<'_>) -> usize {
        step.spans.iter().map(|span| self.span_tiles(span)).sum()
    }

    /// For each run of spans that take the same kernel: that, its tile's queries, and its tiles. Each
    /// token has numbers for enough tiles of its own, and a span uses the first of its tokens'.
    pub(super) fn runs(
        &self,
        step: &StepTable<'_>,
    ) -> impl Iterator<Item = (KernelId, usize, Range<usize>)> {
        let mut row = 0;
        step.spans.chunk_by(|a, b| self.attend(a).1 == self.attend(b).1).map(move |spans| {
            let last = &spans[spans.len() - 1];
            let (kernel, queries) = self.attend(last);
            let token_tiles = self.gqa_ratio.div_ceil(queries);
            let first = row * token_tiles;
            row += spans.iter().map(|span| span.tokens.len()).sum::<usize>();
            (
                kernel,
                queries,
                first..(row - last.tokens.len()) * token_tiles + self.span_tiles(last),
            )
        })
    }
}

/// Whether so many queries make a long tile worth its cost.
fn fills(queries: usize, tile: usize) -> bool {
    2 * queries >= tile
}
