// Patches of 128 rows by 16 tokens.

#include "linear/patch_mma.cuh"

extern "C" __global__ void __launch_bounds__(mma_threads, 1)
    linear_mma_16(const __grid_constant__ PatchParameters p) {
    patches_by_mma<16>(p);
}
