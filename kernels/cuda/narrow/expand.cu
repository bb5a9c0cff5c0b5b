// Expands quantised weights to INT8 in scratch memory, once for all the tokens of a long step.

#include "barrier.cuh"
#include "narrow/rotation.cuh"

constexpr u32 warps = 4;

struct Parameters {
    DeviceMatrix matrix;
    u8* expanded;
};

// Two neighbouring warps take the tiles of a group. The first makes the sums of their runs, and the
// second the differences. A tile that is not `present` is all zeros.
DEVICE ByteTile half_of_group(const DeviceMatrix& matrix, InGlobal memory, bool present) {
    __shared__ uint4 fragments[warps][tile_steps][32];
    __shared__ float2 row_peaks[warps][32];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const auto meet = [&] { warp < 2 ? named_sync<64>(1) : named_sync<64>(2); };
    u32 own[tile_steps][4] = {};
    if (present) decode_quantised(matrix, memory, own);
#pragma unroll
    for (int step = 0; step < tile_steps; ++step) {
        fragments[warp][step][lane] = {own[step][0], own[step][1], own[step][2], own[step][3]};
    }
    meet();
    const RunTransform runs;
    float x[4][16];
#pragma unroll
    for (int run = 0; run < 16; ++run) {
        const uint4 other = fragments[warp ^ 1][run / 2][lane];
        const u32* pairs = own[run / 2] + run % 2 * 2;
        const u32 a[4] = {pairs[0], pairs[1], run % 2 ? other.z : other.x, run % 2 ? other.w : other.y};
        float c[4] = {};
        mma_bf16(c, a, runs.of(run) ^ warp % 2 * 0x80008000, runs.of(run));
        x[0][run] = c[0], x[1][run] = c[1], x[2][run] = c[2], x[3][run] = c[3];
    }
    return runs_to_int8(x, [&](float2& peaks) {
        row_peaks[warp][lane] = peaks;
        meet();
        const float2 other = row_peaks[warp ^ 1][lane];
        peaks = {fmaxf(peaks.x, other.x), fmaxf(peaks.y, other.y)};
    });
}

// A warp makes one tile. Each row block is filled up to whole groups.
extern "C" __global__ void __launch_bounds__(32 * warps, 5) linear_expand(const Parameters p) {
    release_dependents();
    const u32 index = blockIdx.x * warps + threadIdx.x / 32;
    const u32 depth = (p.matrix.k_tiles + int8_group_tiles - 1) / int8_group_tiles * int8_group_tiles;
    if (index >= p.matrix.row_blocks * depth) return;
    const InGlobal memory = {p.matrix.tile(index / depth, index % depth)};
    const ByteTile tile = int8_group_tiles == 1
                              ? weights_to_int8(p.matrix, memory)
                              : half_of_group(p.matrix, memory, index % depth < p.matrix.k_tiles);
    await_inputs();
    tile.store(p.expanded + u64(index) * ByteTile::bytes, threadIdx.x % 32);
}
