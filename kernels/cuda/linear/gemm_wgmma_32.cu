// GEMM with block tiles of 256 rows by 32 tokens.

#include "linear/gemm_wgmma.cuh"

extern "C" __global__ void __launch_bounds__(576, 1)
    linear_gemm_wgmma_32(const __grid_constant__ GemmParameters p) {
    gemm_wgmma<16, 1, 32>(p);
}
