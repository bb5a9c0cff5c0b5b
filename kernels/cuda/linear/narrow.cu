// Normalises a Linear's input and rounds it to bf16, in the order that the patch kernels copy it.

#include "linear/input.cuh"
#include "linear/panels.cuh"

constexpr int threads = 256;

struct Parameters {
    Input input;
    Panels panels;
};

// A block takes one token (x) and a share of its columns (y).
extern "C" __global__ void __launch_bounds__(threads) linear_narrow(const Parameters p) {
    release_dependents();
    p.input.prefetch_norm();
    await_inputs();
    const u32 token = blockIdx.x, cols = p.input.cols;
    const float* row = p.input.rows.row(token);

    float factor = 1.0f;
    if (p.input.norm) {
        __shared__ float parts[threads / 32];
        float squares = 0.0f;
        for (u32 first = 8 * threadIdx.x; first < cols; first += 8 * threads * 3) {
            Eight values[3];
#pragma unroll
            for (int i = 0; i < 3; ++i) values[i] = Eight::at(row, first + 8 * threads * i, cols);
#pragma unroll
            for (int i = 0; i < 3; ++i) squares += values[i].squares();
        }
        squares = warp_sum(squares);
        if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = squares;
        __syncthreads();
        factor = p.input.inverse_rms(warp_sum<threads / 32>(parts[threadIdx.x % (threads / 32)]));
    }

    const u32 first = 8 * (blockIdx.y * threads + threadIdx.x);
    for (u32 col = first; col < p.panels.cols; col += 8 * threads * gridDim.y) {
        Eight values = Eight::at(row, col, cols);
        if (p.input.norm) values = values * factor * Eight::at(p.input.norm, col, cols);
        *reinterpret_cast<uint4*>(p.panels.at(token, col)) = values.to_bf16();
    }
}
