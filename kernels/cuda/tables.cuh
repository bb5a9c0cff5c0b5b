// A step as the kernels read it. crates/cuda/src/tables.rs writes the same records. No kernel
// writes them, so they may be read before `await_inputs`.
#pragma once

#include "common.cuh"

constexpr u32 page_tokens = 64;
// Tokens in one chunk of a span that has several.
constexpr u32 chunk_tokens = 32;

struct alignas(16) SpanRecord {
    // The row of its first token.
    u32 row;
    u32 length;
    u32 start;
    u32 slot;
    // Where its pages begin in the table of pages.
    u32 pages;
    // Where its parts begin if it has one token, and otherwise its chunks.
    u32 first_piece;
    u32 pieces;
    u32 padding;
};

// The pages of a one-token span that one block attends to. Unused parts have no positions.
struct alignas(16) PartRecord {
    u32 row;
    u32 pages;
    u32 positions;
    // 1 if the last position is the new token's.
    u32 appends;
};

constexpr u32 no_target = 0xffffffffu;

struct PickRecord {
    u32 row;
    u32 top;
    u32 target;
};

struct AdjustmentRecord {
    u32 pick;
    u32 token;
    float amount;
};
