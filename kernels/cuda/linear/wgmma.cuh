// The warpgroup matrix instructions of sm_90a.
#pragma once

#include "common.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Describes rows of 128 swizzled bytes, with 1,024 bytes from each eight rows to the next.
// `sixteenths` is their address in shared memory, over 16.
DEVICE u64 swizzled_rows(u32 sixteenths) { return u64(1 << 30 | 1024 / 16) << 32 | sixteenths; }

// c (64 x Tokens) += a (64 x 16) * b. Each warp holds 16 rows of a and c, in mma's fragments.
template <int Tokens>
DEVICE void wgmma_bf16(float (&c)[Tokens / 8][4], const u32 (&a)[4], u64 b) {
#define C8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define C16(i) C8(i), C8(i + 1)
#define C32(i) C16(i), C16(i + 2)
#define C64(i) C32(i), C32(i + 4)
#define R8 "%0, %1, %2, %3"
#define R16 R8 ", %4, %5, %6, %7"
#define R32 R16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define R64 R32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define R128                                                                               \
    R64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
        ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(n, operands, ...)                                                              \
    if constexpr (Tokens == n)                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" R##n "}, " operands \
                 ", 1, 1, 1, 0;"                                                             \
                 : __VA_ARGS__                                                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
    WGMMA(8, "{%4, %5, %6, %7}, %8", C8(0));
    WGMMA(16, "{%8, %9, %10, %11}, %12", C16(0));
    WGMMA(32, "{%16, %17, %18, %19}, %20", C32(0));
    WGMMA(64, "{%32, %33, %34, %35}, %36", C64(0));
    WGMMA(128, "{%64, %65, %66, %67}, %68", C64(0), C64(8));
#undef WGMMA
#undef R128
#undef R64
#undef R32
#undef R16
#undef R8
#undef C64
#undef C32
#undef C16
#undef C8
}

// Keeps the compiler from moving a register's uses across the wgmma instructions around it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int Count>
DEVICE void pin(T (&values)[Count]) {
#pragma unroll
    for (T& value : values) pin(value);
}
