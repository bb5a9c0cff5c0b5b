// The grouped GEMM with inputs in bf16.
#include "experts/grouped_gemm.cuh"

EXPERTS_KERNEL(grouped_gemm, experts::threads, 1) { experts::grouped_gemm<experts::Bf16Inputs>(p); }
