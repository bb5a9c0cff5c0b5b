// sm_90a's warpgroup products, in the two forms that attention needs. Sums are 64 x 64, and each
// warp holds 16 rows of them as 8 of `mma_bf16`'s tiles.
#pragma once

#include "common.cuh"

// The wgmma descriptor of a tile with the 128-byte swizzle. Both strides are those of 8 rows.
DEVICE u64 describe(u32 address) { return 0x4000004000400000ull | (address >> 4 & 0x3fff); }

DEVICE void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void products_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of the sums across this point.
template <u32 Tiles>
DEVICE void pin(float (&sums)[Tiles][4]) {
#pragma unroll
    for (u32 i = 0; i < 4 * Tiles; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

#define TILE(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS TILE(0), TILE(1), TILE(2), TILE(3), TILE(4), TILE(5), TILE(6), TILE(7)
#define PRODUCT                                                                         \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "                             \
    "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
    "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// sums (+)= a * transpose(b), with 16 columns of each.
template <bool Add>
DEVICE void multiply_rows(float (*sums)[4], u64 a, u64 b) {
    asm volatile(PRODUCT "%32, %33, %34, 1, 1, 0, 0;" : SUMS : "l"(a), "l"(b), "n"(int{Add}));
}

// sums += a * b, with 16 rows of b.
DEVICE void multiply_columns(float (*sums)[4], const u32 (&a)[4], u64 b) {
    asm volatile(PRODUCT "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : SUMS
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

#undef TILE
#undef SUMS
#undef PRODUCT
