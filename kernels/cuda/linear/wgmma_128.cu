// Patches of 256 rows by 128 tokens.

#include "linear/patch_wgmma.cuh"

extern "C" __global__ void __launch_bounds__(384, 1)
    linear_wgmma_128(const __grid_constant__ PatchParameters p) {
    patches_by_wgmma<8, 2, 128>(p);
}
