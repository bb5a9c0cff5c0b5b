// Expands quantised weights to INT8 in scratch memory, once for all the tokens of a long step.

#include "narrow/rotation.cuh"

constexpr u32 warps = 4;

struct Parameters {
    DeviceMatrix matrix;
    u8* expanded;
};

// A warp takes one tile.
extern "C" __global__ void __launch_bounds__(32 * warps, 5) linear_expand(const Parameters p) {
    release_dependents();
    const u32 index = blockIdx.x * warps + threadIdx.x / 32;
    if (index >= p.matrix.row_blocks * p.matrix.k_tiles) return;
    const ByteTile tile = weights_to_int8(p.matrix, InGlobal{p.matrix.tile(0, index)});
    await_inputs();
    tile.store(p.expanded + u64(index) * ByteTile::bytes, threadIdx.x % 32);
}
