// A Linear's input rows, read four values at a time.
#pragma once

#include "common.cuh"

// Rows and norms are padded with zeros to a multiple of eight.
DEVICE float4 four_at(const float* first) { return *reinterpret_cast<const float4*>(first); }

DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

DEVICE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

DEVICE float sum_of_squares(float4 a) { return a.x * a.x + a.y * a.y + a.z * a.z + a.w * a.w; }

DEVICE uint2 to_bf16(float4 a) { return {pack_bf16(a.x, a.y), pack_bf16(a.z, a.w)}; }

struct LinearInput {
    View rows;
    // Null if there is no norm.
    const float* norm;
    float epsilon;
    u32 cols;

    DEVICE float inverse_rms(float squares) const {
        return rsqrtf(__fdividef(squares, cols) + epsilon);
    }

    // A norm's weights are evicted from L2 between steps, so one block prefetches them while the
    // kernel before this one runs.
    template <int Threads>
    DEVICE void prefetch_norm() const {
        if (!norm || blockIdx.x != 0) return;
        for (u32 col = 8 * threadIdx.x; col < cols; col += 8 * Threads) prefetch_l2(norm + col);
    }
};
