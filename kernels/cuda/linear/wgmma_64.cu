// Patches of 128 rows by 64 tokens.

#include "linear/patch_wgmma.cuh"

extern "C" __global__ void __launch_bounds__(320, 2)
    linear_wgmma_64(const __grid_constant__ PatchParameters p) {
    patches_by_wgmma<1, 64>(p);
}
