// F16 weights. Inputs need bf16's range, so the tensor cores take each weight as the sum of two bf16,
// which is exact.
#pragma once

#include "formats/codes.cuh"

// Stored like `Bf16`. Its levels are the nearest bf16, and a kernel multiplies once more by what they
// leave out.
struct F16 : Bf16 {
    DEVICE void levels(int step, u32 (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = unpack_f16(words[4 * step + i]);
            a[i] = pack_bf16(pair.x, pair.y);
        }
    }

    DEVICE void raw(int step, u32 (&a)[4]) const { levels(step, a); }

    DEVICE void low_term(int step, u32 (&a)[4]) const {
        levels(step, a);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = unpack_f16(words[4 * step + i]);
            a[i] = pack_bf16(pair.x - __uint_as_float(a[i] << 16),
                             pair.y - __uint_as_float(a[i] & 0xffff0000));
        }
    }
};

template <class Tile>
concept HasLowTerm = requires { &Tile::Codes::low_term; };
