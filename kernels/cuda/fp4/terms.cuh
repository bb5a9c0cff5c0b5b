// Activations as sums of NVFP4 terms, each of which encodes what those before it have left over.
// One term is off by about 10%, two by 1%, and three by less than rounding to bf16.
#pragma once

#include "common.cuh"

// The power of two that a row is divided by, so that its largest magnitude `peak` falls between
// 1024 and 2048. A term can hold up to 6 * 448.
struct Fp4Unit {
    u32 bits;

    DEVICE explicit Fp4Unit(float peak)
        : bits(max(__float_as_uint(peak) & 0x7f800000, 11u << 23) - (10u << 23)) {}

    DEVICE float value() const { return __uint_as_float(bits); }
    DEVICE float inverse() const { return __uint_as_float(0x7f000000 - bits); }
};

DEVICE float peak_of(const float (&x)[8]) {
    float peak = 0.0f;
#pragma unroll
    for (float value : x) peak = fmaxf(peak, fabsf(value));
    return peak;
}

DEVICE u32 pack_e4m3(float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

// Half of a group of 16. Value i is code i / 2 + i % 2 * 4, as in the KV cache.
struct Term {
    u32 codes, scale;
};

// Quantises `x` to one term, and leaves the remainder in `x`. Whole warps call this, and each even
// lane shares a group of 16 with the next.
DEVICE Term take_term(float (&x)[8]) {
    Term term = {0, max(pack_e4m3(warp_max<2>(peak_of(x)) * (1.0f / 6.0f), 0.0f), 1u)};
    const float scale = 256.0f * unpack_f16(term.scale << 7).x, inverse = __fdividef(1.0f, scale);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float size = fminf(fabsf(x[i]) * inverse, 6.0f);
        // Adding and subtracting this large number rounds to E2M1's one bit of fraction.
        const float ballast =
            __uint_as_float(__float_as_uint(fmaxf(size, 1.0f)) & 0x7f800000) * 0x1p22f;
        const float level = copysignf(__fadd_rn(size, ballast) - ballast, x[i]);
        const u32 bits = __float_as_uint(level * 0x1p-126f);
        term.codes |= (bits >> 28 | bits >> 22 & 7) << (i / 2 * 4 + i % 2 * 16);
        x[i] -= level * scale;
    }
    return term;
}
