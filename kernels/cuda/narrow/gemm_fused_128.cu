// INT8 GEMM of any quantised format, with block tiles of 128 rows by 128 tokens.

#include "narrow/gemm_fused.cuh"

extern "C" __global__ void __launch_bounds__(byte_mma_threads, 1)
    linear_gemm_fused_128(const __grid_constant__ GemmParameters p) {
    byte_gemm_mma<Int8Numbers, RoundedInRegisters, 1, 128>(p);
}
