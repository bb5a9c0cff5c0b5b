// A step as the kernels read it. crates/cuda/src/tables/records.rs declares the same records. No
// op writes them, so they may be read before `await_inputs`.
//
// A decode span has at most 16 tokens, as when a sequence decodes or verifies drafts. Longer ones
// are prefill spans.
#pragma once

#include "common.cuh"

constexpr u32 page_tokens = 64;
// Tokens in one chunk of a prefill span.
constexpr u32 chunk_tokens = 32;

struct alignas(16) SpanRecord {
    // The row of its first token.
    u32 row;
    u32 length;
    u32 start;
    u32 slot;
    // Where its block table begins, among the step's block tables.
    u32 pages;
    // The first of a decode span's KV splits or of a prefill span's chunks, and how many there are.
    u32 first_piece;
    u32 pieces;
    u16 accepted;
    u16 drafts;

    // The tokens before its drafts.
    DEVICE u32 committed() const { return length - drafts; }
};

// A KV split: the pages of a decode span that one block attends to, as in Flash-Decoding. Unused
// splits have no positions.
struct alignas(16) KvSplitRecord {
    // The row of its span's first token.
    u32 row;
    // Where its first page is, among the step's block tables.
    u32 pages;
    u32 positions;
    // Its span's index among the decode spans.
    u32 span : 31;
    // 1 for a span's last split, whose block appends the new token to the cache.
    u32 appends : 1;
};

// Which tokens one row of logits comes from.
struct alignas(8) LogitsRecord {
    // The row after its span's last.
    u32 end;
    // How many of the span's requests are left, this one included.
    u32 left;

    DEVICE u32 first_row(u32 group) const { return end - left * group; }
};
