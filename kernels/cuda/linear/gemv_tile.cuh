// One tile times eight tokens in shared memory. Scales are applied to each group's sums, which is
// cheaper than applying them to its weights, and exact.
#pragma once

#include "formats/tile.cuh"

// Inputs are stored times 2^`input_power`, so that their products with raw codes do not underflow.
constexpr int input_power = 64;

#if HAS_WGMMA && !defined(SPARE_REGISTERS)

// A card with wgmma reads its memory about as fast as it can decode weights, and has tensor cores
// to spare. So the codes are multiplied in their `raw` form (formats/codes.cuh). A second mma, by a
// constant, then subtracts their zero point, or sums the inputs for a format with minima.
template <class Tile>
DEVICE void multiply(const Tile& tile, u32 inputs, float (&sums)[4]) {
    using Codes = Tile::Codes;
    constexpr int group = Tile::Scales::steps;
    constexpr bool has_minima = Tile::Scales::has_minima;
    const u32 upper = has_minima ? 0x80018001 : Tile::minus_zero(0);
    const u32 lower = has_minima ? 0x80008000 | Codes::lower_gain * 0x10001 : Tile::minus_zero(1);
    const u32 constant[4] = {upper, lower, upper, lower};
    u32 a[4], b[4];
#pragma unroll
    for (int first = 0; first < tile_steps; first += group) {
        float partial[4] = {}, minus_inputs[4] = {};
#pragma unroll
        for (int step = first; step < first + group; ++step) {
            if (step % 2 == 0) read_inputs<Tile>(b, inputs, step);
            const u32 b0 = b[step % 2 * 2], b1 = b[step % 2 * 2 + 1];
            if (Codes::raw_zero != 0)
                mma_bf16(has_minima ? minus_inputs : partial, constant, b0, b1);
            tile.codes.raw(step, a);
            mma_bf16(partial, a, b0, b1);
            if constexpr (HasLowTerm<Tile>) tile.codes.low_term(step, a), mma_bf16(partial, a, b0, b1);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sums[i] = fmaf(partial[i], tile.scale(first, i / 2), sums[i]);
            if constexpr (has_minima) {
                sums[i] = fmaf(minus_inputs[i], tile.scales.minimum(first / group, i / 2), sums[i]);
            }
        }
    }
}

// What turns the sums of row g + 8 * half into products.
template <class Tile>
DEVICE float sum_factor(int half) {
    using Codes = Tile::Codes;
    return power_of_two(-input_power - Codes::raw_power) / (half ? Codes::lower_gain : 1);
}

#else

template <class Tile>
DEVICE void multiply(const Tile& tile, u32 inputs, float (&sums)[4]) {
    constexpr int group = Tile::Scales::steps;
    constexpr bool scale_sums =
        !Tile::Scales::has_minima && (group > 1 || HasCodebook<typename Tile::Codes>);
    float partial[4];
    u32 a[4], b[4];
#pragma unroll
    for (int step = 0; step < tile_steps; ++step) {
        if (step % 2 == 0) read_inputs<Tile>(b, inputs, step);
        if constexpr (scale_sums) {
            if (step % group == 0) partial[0] = partial[1] = partial[2] = partial[3] = 0.0f;
            tile.levels(step, a);
            mma_bf16(partial, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
            if constexpr (HasLowTerm<Tile>) {
                tile.codes.low_term(step, a);
                mma_bf16(partial, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
            }
            if (step % group != group - 1) continue;
#pragma unroll
            for (int i = 0; i < 4; ++i)
                sums[i] = fmaf(partial[i], tile.scale(step, i / 2), sums[i]);
        } else {
            tile.decode(step, a);
            mma_bf16(sums, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
        }
    }
}

template <class Tile>
DEVICE float sum_factor(int) {
    return power_of_two(-input_power);
}

#endif
