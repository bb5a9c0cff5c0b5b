// The operands of the 8-bit GEMMs, INT8 and FP8 alike. Both factors have a byte for each value, and
// a scale for each row of each tile.
//
// The inputs that go with one weight tile are an input tile: 128 bytes for each token, with the
// swizzle that wgmma reads, and then each token's scale. Within a step of 16 the columns are in the
// order of a weight tile's quads (formats/codes.cuh), so that tile's words are A fragments as they
// are.
#pragma once

#include "formats/tile.cuh"

constexpr u32 input_tile_token_bytes = tile_cols + 4;

// The neighbouring tiles of a Linear in INT8 that have the same scales. With wgmma, applying the
// scales after each tile would take longer than multiplying it.
constexpr int int8_group_tiles = HAS_WGMMA ? 2 : 1;

// Where a token's 16 bytes of one step are.
DEVICE u32 codes_offset(u32 token, u32 step) { return 128 * token + (step ^ token) % 8 * 16; }

// Where its scale is among the scales. The four that a lane needs of 16 tokens are neighbours.
DEVICE u32 scale_offset(u32 token) {
    return token / 16 * 64 + token % 8 / 2 * 16 + token / 8 % 2 * 8 + token % 2 * 4;
}

// One token's part of an input tile, for a kernel that gathers its tokens.
struct InputRecord {
    uint4 steps[tile_steps];
    float scale;
};

// One lane's share of a tile of weights. In memory it has the layout of `fp8_block`.
struct ByteTile {
    static constexpr u32 code_bytes = tile_rows * tile_cols, bytes = code_bytes + 4 * tile_rows;
    u32 words[16];
    // Of rows g and g + 8.
    float scales[2];

    // Plain FP8 has only row scales, and so shorter tiles.
    DEVICE void load(InShared memory, u32 lane, bool has_scales) {
        load_words<32, 16>(words, memory, lane);
        u32 bits[2] = {__float_as_uint(1.0f), __float_as_uint(1.0f)};
        if (has_scales) load_words<8, 2>(bits, memory + code_bytes, lane / 4);
        scales[0] = __uint_as_float(bits[0]), scales[1] = __uint_as_float(bits[1]);
    }

    DEVICE void store(u8* to, u32 lane) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32* four = words + 4 * i;
            reinterpret_cast<uint4*>(to)[32 * i + lane] = {four[0], four[1], four[2], four[3]};
        }
        if (lane % 4 == 0) reinterpret_cast<float2*>(to + code_bytes)[lane / 4] = {scales[0], scales[1]};
    }
};

// Adds the products of a warp's tiles and the first `tokens` tokens of an input tile, rounded up to
// a multiple of `Run`. `codes` and `scales` are in shared memory.
template <class Numbers, int Run, int RowBlocks, int Eights>
DEVICE void multiply_bytes(const ByteTile (&tiles)[RowBlocks], u32 codes, u32 scales, u32 tokens,
                           float (*sums)[Eights][4]) {
    const u32 lane = fresh_lane();
    u32 token_scales[4], zeros[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        // The shift adds nothing, but keeps these in four registers of their own. ptxas would write a
        // constant anew for each product.
        zeros[i] = Numbers::zero == 0 ? 0 : Numbers::zero | tokens >> (31 - i);
    }
#pragma unroll
    for (int n = 0; n < Eights; ++n) {
        if (n > 0 && 8 * n % Run == 0 && 8 * n >= tokens) return;
        u32 b[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            ldmatrix(b[half], codes + 1024 * n + codes_offset(lane % 8, 4 * half + lane / 8));
        }
        if (n % 2 == 0) InShared{scales + 32 * n + lane % 4 * 16}.read<4>(token_scales);
#pragma unroll
        for (int row_block = 0; row_block < RowBlocks; ++row_block) {
            const ByteTile& tile = tiles[row_block];
            u32 c[4] = {zeros[0], zeros[1], zeros[2], zeros[3]};
#pragma unroll
            for (int i = 0; i < 4; ++i) Numbers::mma(c, tile.words + 4 * i, b[i / 2] + i % 2 * 2);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                float& sum = sums[row_block][n][i];
                sum = fmaf(Numbers::times(c[i], tile.scales[i / 2]),
                           __uint_as_float(token_scales[n % 2 * 2 + i % 2]), sum);
            }
        }
    }
}
