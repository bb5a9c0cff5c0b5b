// What every kernel shares: dependent launch, small maths, asynchronous copies and tensor cores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// The build defines a HAS_* macro as 0 or 1 for each capability of nix/targets.toml, and the host
// launches to match. Test __CUDA_ARCH__ only to choose between instructions that do the same thing.
#ifndef HAS_DEPENDENT_LAUNCH
#error "the HAS_* macros are not defined; compile with ./dev kernels or nix/cubin.sh"
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

constexpr u32 all_lanes = 0xffffffffu;

// The rows of an activation buffer, from some column on.
struct View {
    float* first;
    u64 stride;

    DEVICE float* row(u32 index) const { return first + index * stride; }
};

// With dependent launch, a kernel starts once each block of the one before it calls this or exits.
DEVICE void release_dependents() {
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until every earlier kernel has finished. Before it, a kernel may read what no kernel of
// this step writes, and may write nothing. Activations must not be read through `__restrict__` or
// `__ldg`, which let the compiler move the load above this call.
DEVICE void await_inputs() {
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The sum over each aligned group of `Lanes` lanes, in all of them.
template <int Lanes = 32>
DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(all_lanes, value, distance);
    }
    return value;
}

template <int Lanes = 32>
DEVICE float warp_max(float value) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
        value = fmaxf(value, __shfl_xor_sync(all_lanes, value, distance));
    }
    return value;
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

DEVICE float silu(float x) { return x * sigmoid(x); }

// Two values in one register, `low` at the lower address.
DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Saturates at the largest finite value.
DEVICE u32 pack_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float2 unpack_f16(u32 pair) {
    return __half22float2(*reinterpret_cast<const __half2*>(&pair));
}

DEVICE u32 shared_address(const void* pointer) {
    return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

DEVICE void prefetch_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From sm_90 on: the same for a multiple of 16 bytes.
DEVICE void prefetch_bulk(const void* first, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
}

// Starts a copy of 16 bytes to shared memory, or of zeros if `present` is false.
DEVICE void copy_async16(u32 to, const void* from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
}

DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than `Pending` of this thread's committed groups are under way.
template <int Pending>
DEVICE void copy_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the rows of matrix i.
DEVICE void ldmatrix(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void ldmatrix_transposed(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

// c (16 x 8) += a (16 x 16) * b (16 x 8). With g = lane / 4 and t = lane % 4, a lane holds:
//   a: rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8, and the column after each
//   b: column g at rows 2t and 2t + 8, and the row after each
//   c: rows g, g, g + 8, g + 8 at columns 2t, 2t + 1, 2t, 2t + 1
DEVICE void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
