// Inputs in bf16 are stored as panels of some tokens by 64 columns, with all the panels of those
// tokens together. A panel is laid out as shared memory wants it, with the 128-byte swizzle that
// wgmma reads and that keeps ldmatrix free of conflicts, so a plain copy brings it in.
#pragma once

#include "common.cuh"

// Where the eight values from `col` on are, from the first panel of `tokens` tokens.
DEVICE u32 panel_offset(u32 tokens, u32 token, u32 col) {
    return (col / 64 * tokens + token) * 128 + ((col / 8 ^ token) % 8) * 16;
}

// A step's panels.
struct Panels {
    u8* first;
    // In each panel: a power of two.
    u32 tokens;
    // A multiple of 128.
    u32 cols;

    DEVICE u8* at(u32 token, u32 col) const {
        const u32 within = token & (tokens - 1);
        return first + u64(token - within) * 2 * cols + panel_offset(tokens, within, col);
    }
};
