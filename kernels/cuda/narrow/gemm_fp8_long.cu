// FP8 GEMM with the long block tile.

#include "narrow/gemm.cuh"

extern "C" __global__ void BYTE_GEMM_BOUNDS
    linear_gemm_fp8_long(const __grid_constant__ GemmParameters p) {
    byte_gemm<E4m3Numbers, true>(p);
}
