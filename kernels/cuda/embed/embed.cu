// Copies each token's row out of a packed table, in single precision.

#include "formats/tile.cuh"

struct Parameters {
    DeviceMatrix table;
    View output;
    const u32* tokens;
    u32 width;
};

// One warp for each token (x) and tile (y).
extern "C" __global__ void __launch_bounds__(32) embed(const Parameters p) {
    release_dependents();
    await_inputs();
    const u32 lane = threadIdx.x, row = p.tokens[blockIdx.x];
    const bool lower = row % tile_rows >= 8;
    const float row_scale = p.table.row_scale(row);
    __shared__ float values[tile_cols];

    with_layout(p.table.layout, [&]<class Tile>() {
        // Only four lanes have the row. The others repeat their work, since a codebook's lanes shuffle.
        Tile tile(p.table);
        tile.load(InGlobal{p.table.tile(row / tile_rows, blockIdx.y)}, row % 8 * 4 + lane % 4);
#pragma unroll
        for (int step = 0; step < tile_steps; ++step) {
            u32 a[4];
            tile.levels(step, a);
            const float scale = lower ? tile.scale(step, 1) : tile.scale(step, 0);
            const float offset = lower ? tile.offset(step, 1) : tile.offset(step, 0);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const u32 pair = lower ? a[2 * i + 1] : a[2 * i];
                float* to = values + 16 * step + 8 * i + lane % 4 * 2;
                if (lane >= 4) continue;
                to[0] = fmaf(__uint_as_float(pair << 16), scale, offset);
                to[1] = fmaf(__uint_as_float(pair & 0xffff0000), scale, offset);
                if constexpr (HasLowTerm<Tile>) {
                    const u32* words = tile.codes.words + 4 * step + 2 * i;
                    const float2 exact = unpack_f16(lower ? words[1] : words[0]);
                    to[0] = exact.x, to[1] = exact.y;
                }
            }
        }
    });
    __syncwarp();
    for (u32 i = lane; i < tile_cols; i += 32) {
        const u32 col = blockIdx.y * tile_cols + i;
        if (col < p.width) p.output.row(blockIdx.x)[col] = values[i] * row_scale;
    }
}
