// One tile times eight tokens in shared memory. Scales are applied to each group's sums, which is
// cheaper than applying them to its weights, and exact.
#pragma once

#include "formats/tile.cuh"

// Inputs are stored times 2^`input_power`, so that their products with raw codes do not underflow.
constexpr int input_power = 64;

#if HAS_WGMMA

// c (16 x 8) += a (16 x 8) * b (8 x 8), with both rounded to tf32. A lane holds columns t and t + 4 of
// rows g and g + 8 of a, and those rows of column g of b.
DEVICE void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
    // The instruction itself would cut the last bits off.
    const auto rounded = [](float value) { return __float_as_uint(value) + 0x1000; };
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(rounded(a[0])), "r"(rounded(a[1])), "r"(rounded(a[2])), "r"(rounded(a[3])),
          "r"(rounded(b0)), "r"(rounded(b1)));
}

// Takes a tile's minima off its sums in one product, of each group's minima and its inputs' sums. Those
// sums come from products too, with the tokens as rows, which leaves lane t those of quarter t.
template <class Tile>
struct Minima {
    static constexpr bool has_two_groups = Tile::Scales::steps == 1;
    float minus_inputs[4] = {};

    // `b` is the B fragments of the quarter's two steps.
    DEVICE void add_inputs(const u32 (&b)[4], u32 quarter) {
        // The least bf16, negated, has the factor that raw codes have.
        const auto column = [](u32 index) { return threadIdx.x % 32 / 4 == index ? 0x80018001 : 0; };
        mma_bf16(minus_inputs, b, column(2 * quarter), column(2 * quarter + has_two_groups));
    }

    DEVICE void apply(typename Tile::Scales scales, float (&sums)[4]) const {
        scales.start_at(threadIdx.x % 4);
        float a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            a[i] = scales.minimum(has_two_groups ? i / 2 : 0, i % 2) * (i % 2 ? Tile::Codes::lower_gain : 1);
        }
        const float(&c)[4] = minus_inputs;
        mma_tf32(sums, a, has_two_groups ? c[0] + c[2] : c[0], has_two_groups ? c[1] + c[3] : c[2]);
    }
};

// A card with wgmma reads its memory about as fast as it can decode weights, and has tensor cores
// to spare. So the codes are multiplied in their `raw` form (formats/codes.cuh). A second mma, by a
// constant, then subtracts their zero point, unless the format has minima.
template <class Tile>
DEVICE void multiply(const Tile& tile, u32 inputs, float (&sums)[4]) {
    constexpr int group = Tile::Scales::steps;
    constexpr bool has_minima = Tile::Scales::has_minima;
    const u32 upper = Tile::minus_zero(0), lower = Tile::minus_zero(1);
    const u32 constant[4] = {upper, lower, upper, lower};
    Minima<Tile> minima;
    u32 a[4], b[4];
#pragma unroll
    for (int first = 0; first < tile_steps; first += group) {
        float partial[4] = {};
#pragma unroll
        for (int step = first; step < first + group; ++step) {
            if (step % 2 == 0) read_inputs<Tile>(b, inputs, step);
            if (step % 2 == 0 && has_minima) minima.add_inputs(b, step / 2);
            const u32 b0 = b[step % 2 * 2], b1 = b[step % 2 * 2 + 1];
            if (Tile::Codes::raw_zero != 0 && !has_minima) mma_bf16(partial, constant, b0, b1);
            tile.codes.raw(step, a);
            mma_bf16(partial, a, b0, b1);
            if constexpr (HasLowTerm<Tile>) tile.codes.low_term(step, a), mma_bf16(partial, a, b0, b1);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = fmaf(partial[i], tile.scale(first, i / 2), sums[i]);
    }
    if constexpr (has_minima) minima.apply(tile.scales, sums);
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
            tile.template decode<Scaler::one_lane>(step, a);
            mma_bf16(sums, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
        }
    }
}

template <class Tile>
DEVICE float sum_factor(int) {
    return power_of_two(-input_power);
}

#endif
