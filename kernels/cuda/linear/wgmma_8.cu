// Patches of 256 rows by 8 tokens.

#include "linear/patch_wgmma.cuh"

extern "C" __global__ void __launch_bounds__(576, 1)
    linear_wgmma_8(const __grid_constant__ PatchParameters p) {
    patches_by_wgmma<16, 1, 8>(p);
}
