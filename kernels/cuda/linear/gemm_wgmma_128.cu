// GEMM with block tiles of 256 rows by 128 tokens.

#include "linear/gemm_wgmma.cuh"

extern "C" __global__ void __launch_bounds__(384, 1)
    linear_gemm_wgmma_128(const __grid_constant__ GemmParameters p) {
    gemm_wgmma<8, 2, 128>(p);
}
