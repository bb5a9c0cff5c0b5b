//! Cuts decode spans' pages into KV splits, so that a few sequences still fill the card.

use bytemuck::Zeroable;
use ninfer_program::PAGE_TOKENS;

use super::records::{APPENDS, KvSplitRecord, SpanRecord};

/// How many KV splits keep every multiprocessor busy.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SplitTargets {
    /// When every decode span is one token.
    pub(crate) one_token: usize,
    pub(crate) several_tokens: usize,
}

impl SplitTargets {
    /// The splits that a step is launched with, if its longest decode span has `longest` tokens.
    pub(crate) fn count(self, spans: usize, longest: usize) -> usize {
        // Two for each span leave room to cut the deep ones when most are shallow.
        let least = spans.saturating_mul(2);
        match longest {
            0 => 0,
            1 => self.one_token.max(least),
            _ => self.several_tokens.max(least),
        }
    }
}

/// Cuts the spans' pages into `count` splits, of which the last ones may be unused.
pub(super) fn cut(spans: &mut [SpanRecord], count: usize) -> Vec<KvSplitRecord> {
    let split_tokens = pages_per_split(spans, count) * PAGE_TOKENS;
    let mut splits = Vec::with_capacity(count);
    for (span, index) in spans.iter_mut().zip(0..) {
        let end = span.end();
        span.first_piece = splits.len() as u32;
        for position in (0..end).step_by(split_tokens) {
            splits.push(KvSplitRecord {
                row: span.row,
                pages: span.pages + (position / PAGE_TOKENS) as u32,
                positions: split_tokens.min(end - position) as u32,
                span: if position + split_tokens >= end { index | APPENDS } else { index },
            });
        }
        span.pieces = splits.len() as u32 - span.first_piece;
    }
    splits.resize(count, KvSplitRecord::zeroed());
    splits
}

/// The smallest size that cuts the spans into no more than `count` splits, by binary search.
fn pages_per_split(spans: &[SpanRecord], count: usize) -> usize {
    let mut low = 1;
    let mut high = spans.iter().map(SpanRecord::used_pages).max().unwrap_or(1);
    while low < high {
        let middle = (low + high) / 2;
        let splits: usize = spans.iter().map(|span| span.used_pages().div_ceil(middle)).sum();
        if splits <= count {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}
