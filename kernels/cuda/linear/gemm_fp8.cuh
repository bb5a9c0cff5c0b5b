// GEMM from sm_89 on, with FP8 weights and FP8 inputs.
//
// For each 128 columns, the packed input has one input tile: two planes of 64 bytes for each token,
// which are the B fragments of four steps for t = 0 to 3, and then each token's scale. Within a
// step the columns are in the weights' order, so a weight tile's words are A fragments as they are.
#pragma once

#include "linear/gemm_mma.cuh"

// c (16 x 8) += a (16 x 32) * b (32 x 8), with four values where `mma_bf16` has two.
DEVICE void mma_e4m3(float (&c)[4], const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

template <int Tokens>
struct Fp8Inputs {
    static constexpr int bytes = (tile_cols + 4) * Tokens;

    template <class Body>
    static DEVICE void with_tile(const DeviceMatrix& matrix, Body body) {
        if (matrix.tile_bytes == E4m3::bytes) {
            body.template operator()<Tile<E4m3, Unscaled>>();
        } else {
            body.template operator()<Tile<E4m3, Wide>>();
        }
    }

    template <class Tile>
    static DEVICE void multiply(const Tile& tile, u32 address, float (&sums)[Tokens / 8][4]) {
        const u32 lane = threadIdx.x % 32;
        const InShared input_tile = {address};
#pragma unroll
        for (int n_tile = 0; n_tile < Tokens / 8; ++n_tile) {
            u32 b[8], scales[2];
            (input_tile + 512 * n_tile + 16 * lane).read<4>(b);
            (input_tile + 64 * Tokens + 512 * n_tile + 16 * lane).read<4>(b + 4);
            (input_tile + 128 * Tokens + 32 * n_tile + lane % 4 * 8).read<2>(scales);
            // The instruction may keep as few as 14 bits of its sums, so they move to fp32 after
            // each tile.
            float c[4] = {};
#pragma unroll
            for (int i = 0; i < 4; ++i) mma_e4m3(c, tile.codes.words + 4 * i, b + 2 * i);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                sums[n_tile][i] += c[i] * (tile.scale(0, i / 2) * __uint_as_float(scales[i % 2]));
            }
        }
    }
};
