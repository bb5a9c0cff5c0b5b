// Patches of 256 rows by 16 tokens.

#include "linear/patch_wgmma.cuh"

extern "C" __global__ void __launch_bounds__(576, 1)
    linear_wgmma_16(const __grid_constant__ PatchParameters p) {
    patches_by_wgmma<16, 1, 16>(p);
}
