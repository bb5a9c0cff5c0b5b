// GEMM with block tiles of 128 rows by 128 tokens.

#include "linear/gemm_fp8.cuh"

extern "C" __global__ void __launch_bounds__(mma_threads, 1)
    linear_gemm_fp8_128(const __grid_constant__ GemmParameters p) {
    gemm_mma<128, Fp8Inputs<128>>(p);
}
