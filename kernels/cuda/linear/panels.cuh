// Inputs in bf16 are stored as panels of some tokens by 64 columns, with all the panels of those
// tokens together. A panel is laid out as shared memory wants it, with the 128-byte swizzle that
// wgmma reads and that keeps ldmatrix free of conflicts, so a plain copy brings it in.
#pragma once

#include "common.cuh"

// Where the eight values from `col` on are, from the first panel of `tokens` tokens.
DEVICE u32 panel_offset(u32 tokens, u32 token, u32 col) {
    return (col / 64 * tokens + token) * 128 + ((col / 8 ^ token) % 8) * 16;
}
