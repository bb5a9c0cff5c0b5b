// Normalises a Linear's input and rounds it to bytes, in the input tiles of byte_tile.cuh.
#pragma once

#include "linear/input.cuh"
#include "linear/packed_input.cuh"
#include "narrow/byte_tile.cuh"

// Eight lanes take each tile.
constexpr u32 quantise_threads = 128, quantise_tiles = quantise_threads / 8;

struct QuantiseBytesParameters {
    LinearInput input;
    // Unless it is null, the input is here, where a SwiGLU has written it, and not in its rows.
    PackedInput in_bf16;
    u8* input_tiles;
    // In each input tile.
    u32 tokens;
};

DEVICE void unpack_eight(const void* from, float* to) {
    const uint4 eight = *static_cast<const uint4*>(from);
    const u32 pairs[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        to[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
}

// The 16 values from `first` on, times the norm's weights. Returns the sum of their squares before.
DEVICE float read_step(const QuantiseBytesParameters& p, u32 first, float (&x)[16]) {
    const LinearInput& input = p.input;
    if (p.in_bf16.first && first < input.cols) {
        unpack_eight(p.in_bf16.at(blockIdx.x, first), x);
        unpack_eight(p.in_bf16.at(blockIdx.x, first + 8), x + 8);
        return 0.0f;
    }
    float4 fours[4];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        const u32 col = first + 4 * i;
        fours[i] = col < input.cols ? four_at(input.rows.row(blockIdx.x) + col) : float4{};
    }
    float squares = 0.0f;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        float4 four = fours[i];
        squares += sum_of_squares(four);
        if (input.norm && first + 4 * i < input.cols) four = four * four_at(input.norm + first + 4 * i);
        x[4 * i] = four.x, x[4 * i + 1] = four.y, x[4 * i + 2] = four.z, x[4 * i + 3] = four.w;
    }
    return squares;
}

// A block takes one token (x). Blocks along y share its tiles, so with a norm there is only one.
// `round(x, codes)` makes a lane's step into bytes, and returns the scale of its tile. Zeros
// fill the last group of tiles.
template <int GroupTiles, class Round>
DEVICE void quantise_bytes(const QuantiseBytesParameters& p, Round round) {
    release_dependents();
    await_inputs();
    constexpr u32 group_cols = GroupTiles * tile_cols;
    const u32 tiles = (p.input.cols + group_cols - 1) / group_cols * GroupTiles, step = threadIdx.x % 8;
    const u32 token = blockIdx.x % p.tokens, tile_bytes = input_tile_token_bytes * p.tokens;
    u8* const input_tiles = p.input_tiles + u64(blockIdx.x / p.tokens) * tiles * tile_bytes;
    const auto scale_of = [&](u32 tile) -> float& {
        u8* scales = input_tiles + tile * tile_bytes + tile_cols * p.tokens;
        return *reinterpret_cast<float*>(scales + scale_offset(token));
    };
    float squares = 0.0f;
    for (u32 first = blockIdx.y * quantise_tiles; first < tiles; first += gridDim.y * quantise_tiles) {
        if (first + threadIdx.x / 32 * 4 >= tiles) break;
        const u32 tile = first + threadIdx.x / 8;
        float x[16];
        uint4 codes;
        squares += read_step(p, tile * tile_cols + 16 * step, x);
        const float scale = round(x, codes);
        if (tile >= tiles) continue;
        *reinterpret_cast<uint4*>(input_tiles + tile * tile_bytes + codes_offset(token, step)) = codes;
        if (step == 0) scale_of(tile) = scale;
    }
    if (!p.input.norm) return;

    // The norm's factor changes only the scales, so the row is read once.
    constexpr u32 warps = quantise_threads / 32;
    __shared__ float partials[warps];
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = squares;
    __syncthreads();
    const float factor = p.input.inverse_rms(warp_sum<warps>(partials[threadIdx.x % warps]));
    for (u32 tile = threadIdx.x; tile < tiles; tile += quantise_threads) scale_of(tile) *= factor;
}
