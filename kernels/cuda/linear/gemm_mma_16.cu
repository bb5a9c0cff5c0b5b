// GEMM with block tiles of 128 rows by 16 tokens.

#include "linear/gemm_mma.cuh"

extern "C" __global__ void __launch_bounds__(mma_threads, 1)
    linear_gemm_mma_16(const __grid_constant__ GemmParameters p) {
    gemm_mma<16>(p);
}
