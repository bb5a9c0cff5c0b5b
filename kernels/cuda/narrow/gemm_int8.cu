// GEMM of weights that expand.cu has made INT8.

#include "narrow/gemm.cuh"

extern "C" __global__ void BYTE_GEMM_BOUNDS
    linear_gemm_int8(const __grid_constant__ GemmParameters p) {
    byte_gemm<Int8Numbers, true>(p);
}
