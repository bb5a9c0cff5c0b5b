// A Linear's input rows, read eight values at a time.
#pragma once

#include "common.cuh"

struct Eight {
    float4 low, high;

    // Rows and norms are padded with zeros to a multiple of eight.
    static DEVICE Eight at(const float* row, u32 col, u32 cols) {
        if (col >= cols) return {};
        const float4* from = reinterpret_cast<const float4*>(row + col);
        return {from[0], from[1]};
    }

    DEVICE float squares() const {
        return low.x * low.x + low.y * low.y + low.z * low.z + low.w * low.w +
               (high.x * high.x + high.y * high.y + high.z * high.z + high.w * high.w);
    }

    DEVICE Eight operator*(const Eight& by) const {
        return {{low.x * by.low.x, low.y * by.low.y, low.z * by.low.z, low.w * by.low.w},
                {high.x * by.high.x, high.y * by.high.y, high.z * by.high.z, high.w * by.high.w}};
    }

    DEVICE Eight operator*(float by) const { return *this * Eight{{by, by, by, by}, {by, by, by, by}}; }

    DEVICE uint4 to_bf16() const {
        return {pack_bf16(low.x, low.y), pack_bf16(low.z, low.w), pack_bf16(high.x, high.y),
                pack_bf16(high.z, high.w)};
    }
};

struct Input {
    View rows;
    // Null if there is no norm.
    const float* norm;
    float epsilon;
    u32 cols;

    DEVICE float inverse_rms(float squares) const {
        return rsqrtf(__fdividef(squares, cols) + epsilon);
    }

    // Norms leave L2 between steps, so one block fetches them while the input is being made.
    DEVICE void prefetch_norm() const {
        if (!norm || blockIdx.x != 0) return;
        for (u32 col = 8 * threadIdx.x; col < cols; col += 8 * blockDim.x) prefetch_l2(norm + col);
    }
};
