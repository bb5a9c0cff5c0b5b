// The packed operand of a GEMM: its input in bf16. It is stored as slabs of one block tile's tokens
// by 64 columns, with all the slabs of those tokens together. A slab is laid out as shared memory
// wants it, so a plain copy brings it in. It has the 128-byte swizzle that wgmma reads, and that
// keeps ldmatrix free of bank conflicts.
#pragma once

#include "common.cuh"

// The offset of the eight values from `col` on, from the first slab of `tokens` tokens.
DEVICE u32 packed_offset(u32 tokens, u32 token, u32 col) {
    return (col / 64 * tokens + token) * 128 + ((col / 8 ^ token) % 8) * 16;
}

// The packed input of a whole step.
struct PackedInput {
    u8* first;
    // In each slab: a power of two.
    u32 tokens;
    // A multiple of 128.
    u32 cols;

    DEVICE u8* at(u32 token, u32 col) const {
        const u32 within = token & (tokens - 1);
        return first + u64(token - within) * 2 * cols + packed_offset(tokens, within, col);
    }
};
