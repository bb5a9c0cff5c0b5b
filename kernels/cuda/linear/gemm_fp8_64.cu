// GEMM with block tiles of 128 rows by 64 tokens.

#include "linear/gemm_fp8.cuh"

extern "C" __global__ void __launch_bounds__(mma_threads, 1)
    linear_gemm_fp8_64(const __grid_constant__ GemmParameters p) {
    gemm_mma<64, Fp8Inputs<64>>(p);
}
