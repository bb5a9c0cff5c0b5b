//! The records of kernels/cuda/tables.cuh.

use bytemuck::{Pod, Zeroable};
use ninfer_program::PAGE_TOKENS;

/// Tokens in one chunk of a prefill span.
pub(crate) const CHUNK_TOKENS: usize = 32;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SpanRecord {
    /// The row of its first token.
    pub(super) row: u32,
    pub(crate) length: u32,
    pub(crate) start: u32,
    pub(super) slot: u32,
    /// Where its block table begins, among the step's block tables.
    pub(super) pages: u32,
    /// The first of a decode span's KV splits, or of a prefill span's chunks.
    pub(super) first_piece: u32,
    /// How many of those it has.
    pub(super) pieces: u32,
    pub(super) accepted: u16,
    pub(super) drafts: u16,
}

impl SpanRecord {
    pub(super) fn end(&self) -> usize {
        (self.start + self.length) as usize
    }

    pub(super) fn used_pages(&self) -> usize {
        self.end().div_ceil(PAGE_TOKENS)
    }

    /// A span of no tokens that brings the state up to date: with its backlog, and any accepted drafts.
    pub(super) fn replay(&self) -> Self {
        Self { length: 0, drafts: 0, ..*self }
    }

    /// A span of only this one's drafts, if it has any.
    pub(super) fn tail(&self) -> Option<Self> {
        let length = u32::from(self.drafts);
        let committed = self.length - length;
        let row = self.row + committed;
        let start = self.start + committed;
        (length > 0).then_some(Self { row, length, start, accepted: 0, ..*self })
    }
}

/// The pages of a decode span that one block attends to. An unused split has no positions.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct KvSplitRecord {
    /// The row of its span's first token.
    pub(super) row: u32,
    /// Where its first page is, among the step's block tables.
    pub(super) pages: u32,
    /// How many positions of its pages are in use.
    pub(super) positions: u32,
    /// Its span's index among the decode spans, with [`APPENDS`] set in the span's last split.
    pub(super) span: u32,
}

/// Marks the split whose block appends the new token to the cache.
pub(super) const APPENDS: u32 = 1 << 31;

/// Which tokens one row of logits comes from.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LogitsRecord {
    /// The row after its span's last.
    pub(super) end: u32,
    /// How many of the span's requests are left, this one included.
    pub(super) left: u32,
}
