// A warp's decoded tile times a group's inputs: with wgmma where the card has it, else with mma.
//
// The inputs lie in shared memory in two halves of 64 columns. A token's half is 128 bytes, whose
// 16-byte pieces are exchanged by the token's three low bits.
#pragma once

#include "formats/tile.cuh"

namespace experts {

#if HAS_WGMMA
// Four warpgroups hide each other's decoding, and have registers for this many tokens.
constexpr int job_row_blocks = 16, max_tokens = 96;
#elif defined(INT8_GROUPS)
// Rounding a tile costs as much as its products with many tokens, so groups are as large as the
// registers allow.
constexpr int job_row_blocks = 8, max_tokens = 80;
#else
constexpr int job_row_blocks = 8, max_tokens = 64;
#endif

using Sums = float[max_tokens / 8][4];
using Decoded = u32[tile_steps][4];

DEVICE u32 input_place(u32 token, u32 piece, u32 half_bytes) {
    return piece / 8 * half_bytes + 128 * token + 16 * ((piece ^ token) % 8);
}

#if HAS_WGMMA

#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define BIND_1(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define BIND_4(n) BIND_1(n), BIND_1(n + 1), BIND_1(n + 2), BIND_1(n + 3)
#define BIND_ALL BIND_4(0), BIND_4(4), BIND_4(8)
#define WGMMA(tokens)                                                                      \
    if constexpr (Tokens == tokens) {                                                      \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens                           \
                     "k16.f32.bf16.bf16 {" SUMS_##tokens                                   \
                     "}, {%48, %49, %50, %51}, %52, 1, 1, 1, 0;"                           \
                     : BIND_ALL                                                            \
                     : "r"(a[step][0]), "r"(a[step][1]), "r"(a[step][2]), "r"(a[step][3]), \
                       "l"(descriptor));                                                   \
    }

// The warpgroups start their products in turn. Left alone, they all decode and then all multiply.
DEVICE void await_turn() {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

DEVICE void pass_turn() {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (threadIdx.x / 128 + 1) % 4) : "memory");
}

// The four warps of a warpgroup call this together.
template <int Tokens>
DEVICE void multiply(Sums& sums, const Decoded& a, u32 inputs, u32 half_bytes) {
    await_turn();
    asm volatile("wgmma.fence.sync.aligned;" : BIND_ALL::"memory");
#pragma unroll
    for (int step = 0; step < tile_steps; ++step) {
        // The 128-byte swizzle, with 1,024 bytes from one run of eight tokens to the next.
        const u32 start = inputs / 16 + step / 4 * (half_bytes / 16) + step % 4 * 2;
        const u64 descriptor = u64(0x40000040) << 32 | start;
        WGMMA(16)
        WGMMA(32)
        WGMMA(48)
        WGMMA(64)
        WGMMA(80)
        WGMMA(96)
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    pass_turn();
    asm volatile("wgmma.wait_group.sync.aligned 0;" : BIND_ALL::"memory");
}

#else

template <int Tokens>
DEVICE void multiply(Sums& sums, const Decoded& a, u32 inputs, u32 half_bytes) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < tile_steps; ++step) {
        const u32 first =
            inputs + input_place(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2, half_bytes);
#pragma unroll
        for (int n = 0; n < Tokens / 8; n += 2) {
            u32 b[4];
            ldmatrix(b, first + 1024 * n);
            mma_bf16(sums[n], a[step], b[0], b[1]);
            mma_bf16(sums[n + 1], a[step], b[2], b[3]);
        }
    }
}

#endif

// Chooses the narrowest instruction that covers `count` tokens.
template <int Least = 16, int Most = max_tokens>
DEVICE void multiply_tokens(u32 count, Sums& sums, const Decoded& a, u32 inputs, u32 half_bytes) {
    constexpr int middle = (Least + Most) / 32 * 16;
    if constexpr (Least == Most) {
        multiply<Most>(sums, a, inputs, half_bytes);
    } else if (count <= middle) {
        multiply_tokens<Least, middle>(count, sums, a, inputs, half_bytes);
    } else {
        multiply_tokens<middle + 16, Most>(count, sums, a, inputs, half_bytes);
    }
}

}  // namespace experts
