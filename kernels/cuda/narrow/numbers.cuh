// The two kinds of 8-bit numbers, and their tensor-core instructions.
//
// `mma` is c (16 x 8) += a (16 x 32) * b (32 x 8), with four values where `mma_bf16` has two. A
// tile's sums begin at `zero`, and `times` turns one into its value times a scale. `wgmma` is the
// same for a warpgroup and 64 columns, and replaces c unless it `Adds`.
#pragma once

#include "narrow/byte_tile.cuh"

#define MMA_OPERANDS " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
#define MMA_BINDINGS                                  \
    : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) \
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])

#define C4(i) "+r"(c[i]), "+r"(c[i + 1]), "+r"(c[i + 2]), "+r"(c[i + 3])
#define C16(i) C4(i), C4(i + 4), C4(i + 8), C4(i + 12)
#define WGMMA(types, signs)                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32." types                             \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"   \
                 " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29,"    \
                 " %30, %31}, {%32, %33, %34, %35}, %36, %37" signs ";"                      \
                 : C16(0), C16(16)                                                           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Adds)));

struct Int8Numbers {
    static constexpr int group_tiles = int8_group_tiles;
    // The float 1.5 * 2^23, whose low bits count in ones. A tile's sum is below 2^21, so an integer
    // added here is a float at once.
    static constexpr u32 zero = 0x4b400000;

    static DEVICE float times(u32 sum, float scale) {
        return fmaf(__uint_as_float(sum), scale, -__uint_as_float(zero) * scale);
    }

    static DEVICE float from_wgmma(u32 sum) { return __int2float_rn(sum); }

    static DEVICE void mma(u32 (&c)[4], const u32* a, const u32* b) {
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32" MMA_OPERANDS ";" MMA_BINDINGS);
    }

    template <bool Adds>
    static DEVICE void wgmma(u32* c, const u32* a, u64 b) {
        WGMMA("s32.s8.s8", "")
    }
};

// These instructions may keep as few as 14 bits of their sums, which is enough for one tile.
struct E4m3Numbers {
    static constexpr int group_tiles = 1;
    static constexpr u32 zero = 0;

    static DEVICE float times(u32 sum, float scale) { return __uint_as_float(sum) * scale; }

    static DEVICE float from_wgmma(u32 sum) { return __uint_as_float(sum); }

    static DEVICE void mma(u32 (&c)[4], const u32* a, const u32* b) {
#if HAS_FP4
        // GeForce RTX 50 runs the plain instruction at half the rate of this one, whose block scales
        // are all 2^0.
        asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X"
            ".f32.e4m3.e4m3.f32.ue8m0" MMA_OPERANDS ", %10, {0, 0}, %10, {0, 0};" MMA_BINDINGS,
            "r"(0x7f7f7f7f));
#elif HAS_FP8
        asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" MMA_OPERANDS ";" MMA_BINDINGS);
#endif
    }

    template <bool Adds>
    static DEVICE void wgmma(u32* c, const u32* a, u64 b) {
        WGMMA("f32.e4m3.e4m3", ", 1, 1")
    }
};

#undef WGMMA
#undef C16
#undef C4
#undef MMA_BINDINGS
#undef MMA_OPERANDS
