// The activation cast before a GEMM: normalises a Linear's input, rounds it to bf16 and writes it
// in the layout of packed_input.cuh.

#include "linear/input.cuh"
#include "linear/packed_input.cuh"

constexpr int threads = 256, batch = 6, block_cols = 4 * threads * batch;

struct Parameters {
    LinearInput input;
    PackedInput packed_input;
};

// A block takes one token (x) and `block_cols` of its columns (y), which covers most rows whole.
extern "C" __global__ void __launch_bounds__(threads) linear_cast(const Parameters p) {
    release_dependents();
    const u32 token = blockIdx.x, cols = p.input.cols;
    const float* row = p.input.rows.row(token);
    float4 values[batch], weights[batch];
    const auto read = [&](float4(&to)[batch], const float* from, u32 first) {
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            const u32 col = first + 4 * (i * threads + threadIdx.x);
            to[i] = col < cols ? four_at(from + col) : float4{};
        }
    };
    if (p.input.norm) read(weights, p.input.norm, blockIdx.y * block_cols);
    await_inputs();
    read(values, row, blockIdx.y * block_cols);

    if (p.input.norm) {
        __shared__ float partials[threads / 32];
        float squares = 0.0f;
#pragma unroll
        for (float4 four : values) squares += sum_of_squares(four);
        for (u32 col = 4 * threadIdx.x; col < cols && gridDim.y > 1; col += 4 * threads) {
            if (col / block_cols != blockIdx.y) squares += sum_of_squares(four_at(row + col));
        }
        squares = warp_sum(squares);
        if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = squares;
        __syncthreads();
        const float factor =
            p.input.inverse_rms(warp_sum<threads / 32>(partials[threadIdx.x % (threads / 32)]));
#pragma unroll
        for (int i = 0; i < batch; ++i) values[i] = values[i] * factor * weights[i];
    }

#pragma unroll
    for (int i = 0; i < batch; ++i) {
        const u32 col = blockIdx.y * block_cols + 4 * (i * threads + threadIdx.x);
        if (col >= p.packed_input.cols) break;
        *reinterpret_cast<uint2*>(p.packed_input.at(token, col) + col % 8 * 2) = to_bf16(values[i]);
    }
}
