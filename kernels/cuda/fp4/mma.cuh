// The block-scaled FP4 instruction of sm_120a, and an emulation of it for testing on other cards.
//
// c (16 x 8) += a (16 x 64) * b (64 x 8), where each register of a and b is eight E2M1 codes, the
// first in the lowest bits, and every 16 codes along a row of a or a column of b share an unsigned
// E4M3 scale. With g = lane / 4 and t = lane % 4, the PTX specification gives a lane:
//   a: rows g, g + 8, g, g + 8 from columns 8t, 8t, 8t + 32, 8t + 32
//   b: column g from rows 8t and 8t + 32
//   c: as `mma_bf16` has it
//   the four scales of a's row g if t is 0 and of row g + 8 if t is 1, the first in the lowest byte
//   the four scales of b's column g if t is 0
#pragma once

#include "common.cuh"

struct Fp4Rows {
    u32 codes[4], scales;
};

struct Fp4Columns {
    u32 codes[2], scales;
};

#if HAS_FP4

DEVICE void mma_fp4(float (&c)[4], const Fp4Rows& a, const Fp4Columns& b) {
    asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
        ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, "
        "%10, {0, 0}, %11, {0, 0};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.codes[0]), "r"(a.codes[1]), "r"(a.codes[2]), "r"(a.codes[3]), "r"(b.codes[0]),
          "r"(b.codes[1]), "r"(a.scales), "r"(b.scales));
}

#else

// The sum of the products of two registers' codes.
DEVICE float dot_e2m1(u32 left, u32 right) {
    int quarters = 0;
#pragma unroll 1
    for (int shift = 0; shift < 32; shift += 4) {
        const auto halves = [&](u32 codes) { return 0xc8643210u >> (codes >> shift & 7) * 4 & 15; };
        const int product = halves(left) * halves(right);
        quarters += (left ^ right) >> shift & 8 ? -product : product;
    }
    return 0.25f * quarters;
}

DEVICE float decode_ue4m3(u32 byte) { return 256.0f * unpack_f16((byte & 0x7f) << 7).x; }

// Out of line, or a kernel would be mostly copies of it.
static __device__ __noinline__ float4 twin_products(Fp4Rows a, Fp4Columns b) {
#ifdef MISREAD_FP4_SCALES
    // A deliberate fault, to test the self-check that compares these kernels with the portable
    // ones.
    a.scales = __byte_perm(a.scales, 0, 0x3120);
#endif
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto of_lane = [](u32 value, u32 lane) { return __shfl_sync(all_lanes, value, lane); };
    float c[4] = {};
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        const u32 lower = i / 2, column = 2 * t + i % 2;
        const u32 a_scales = of_lane(a.scales, 4 * g + lower);
        const u32 b_scales = of_lane(b.scales, 4 * column);
#pragma unroll 1
        for (u32 k = 0; k < 64; k += 8) {
            const u32 owner = k / 8 % 4, byte = k / 16 * 8;
            const u32 left = of_lane(k < 32 ? a.codes[lower] : a.codes[lower + 2], 4 * g + owner);
            const u32 right = of_lane(k < 32 ? b.codes[0] : b.codes[1], 4 * column + owner);
            c[i] += dot_e2m1(left, right) * decode_ue4m3(a_scales >> byte) *
                    decode_ue4m3(b_scales >> byte);
        }
    }
    return {c[0], c[1], c[2], c[3]};
}

DEVICE void mma_fp4(float (&c)[4], const Fp4Rows& a, const Fp4Columns& b) {
    const float4 products = twin_products(a, b);
    c[0] += products.x, c[1] += products.y, c[2] += products.z, c[3] += products.w;
}

#endif
