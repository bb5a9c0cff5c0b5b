// GEMM with block tiles of 256 rows by 128 tokens.

#include "linear/gemm_fp4.cuh"

extern "C" __global__ void __launch_bounds__(fp4_threads, 1)
    linear_gemm_fp4_128(const __grid_constant__ Fp4Parameters p) {
    gemm_fp4<2, 128, 2>(p);
}
