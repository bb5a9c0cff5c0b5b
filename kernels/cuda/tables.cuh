// A step as the kernels read it. crates/cuda/src/tables.rs writes the same records. No kernel
// writes them, so they may be read before `await_inputs`.
#pragma once

#include "common.cuh"

constexpr u32 page_tokens = 64;
// Tokens in one chunk of a long span.
constexpr u32 chunk_tokens = 32;

struct alignas(16) SpanRecord {
    // The row of its first token.
    u32 row;
    u32 length;
    u32 start;
    u32 slot;
    // Where its pages begin in the table of pages.
    u32 pages;
    // Where its parts begin if it is brief, and otherwise its chunks.
    u32 first_piece;
    u32 pieces;
    u16 accepted;
    u16 drafts;

    // The tokens before its drafts.
    DEVICE u32 certain() const { return length - drafts; }
};

// The pages of a brief span that one block attends to. Unused parts have no positions.
struct alignas(16) PartRecord {
    u32 row;
    u32 pages;
    u32 positions;
    // Among the brief spans.
    u32 span : 31;
    // 1 if the last position is the span's last.
    u32 appends : 1;
};

constexpr u32 no_target = 0xffffffffu;

struct alignas(16) PickRecord {
    // The row after its span's last.
    u32 end;
    // The span's picks from this one on.
    u32 left;
    u32 top;
    u32 target;

    DEVICE u32 first_row(u32 group) const { return end - left * group; }
};

struct AdjustmentRecord {
    u32 pick;
    u32 token;
    float amount;
};
