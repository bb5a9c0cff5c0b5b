// Linear by patches on sm_90a. One warp copies weights and one copies inputs into a ring in shared
// memory; the other warps decode the weights into registers and multiply with wgmma.
#pragma once

#include "linear/copiers.cuh"
#include "linear/wgmma.cuh"

// Multiplies the next `count` stages. A batch of steps is decoded while the one before it runs.
template <class Tile, int WarpStrips, int Tokens>
DEVICE void multiply_stages(Ring& ring, u32 count, u32 warp,
                            float (&sums)[WarpStrips][Tokens / 8][4]) {
    constexpr int batch = WarpStrips == 1 && Tokens < 64 ? 4 : 2;
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    do {
        ring.weights_in().wait(ring.lap);
        ring.inputs_in().wait(ring.lap);
        const InShared stage = {ring.address()};
        const InShared weights = stage + 2 * tile_cols * Tokens + warp * WarpStrips * Tile::bytes;
        const u32 panels = ring.address() / 16;
#pragma unroll
        for (int first = 0; first < tile_steps; first += batch) {
            u32 a[WarpStrips][batch][4];
#pragma unroll
            for (int strip = 0; strip < WarpStrips; ++strip) {
                // Only the words that this batch uses are really loaded.
                Tile tile;
                tile.load(weights + strip * Tile::bytes, lane);
#pragma unroll
                for (int i = 0; i < batch; ++i) tile.decode_shrunk(first + i, a[strip][i]);
            }
            pin(a);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                const int step = first + i;
                const u64 b = swizzled_rows(panels + step / 4 * Tokens * 8 + step % 4 * 2);
#pragma unroll
                for (int strip = 0; strip < WarpStrips; ++strip) {
                    wgmma_bf16<Tokens>(sums[strip], a[strip][i], b);
                }
            }
            wgmma_commit();
            if (first + batch < tile_steps) wgmma_wait<1>();
        }
        // The other warpgroups fill this gap. With work in flight across the loop's end, ptxas
        // would run out of registers over the layouts, and serialise every wgmma.
        wgmma_wait<0>();
        if (lane == 0) ring.read().arrive();
        ring.advance();
    } while (--count > 0);
    pin(sums);
#pragma unroll
    for (int i = 0; i < WarpStrips * Tokens / 2; ++i) {
        sums[i / (Tokens / 2)][i / 4 % (Tokens / 8)][i % 4] *= power_of_two(Tile::shrink);
    }
}

// With two strips to a warp, the block has a whole third warpgroup, which gives up its registers.
template <int Warps, int WarpStrips, int Tokens>
DEVICE void patches_by_wgmma(const PatchParameters& p) {
    using Plan = Schedule<Warps, WarpStrips, Tokens>;
    const u32 warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    Plan plan(p);
    extern __shared__ __align__(1024) u8 memory[];
    // A stage holds the inputs, and then a tile of each strip.
    const u32 stage_bytes = Plan::input_bytes + Plan::strips * plan.segment.matrix.tile_bytes;
    Ring ring(shared_address(memory), p.shared_bytes, (stage_bytes + 1023) & ~1023);
    ring.init(Warps);
    __syncthreads();
    release_dependents();

    if (warp >= Warps) {
        if constexpr (WarpStrips > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == Warps) copy_weights(plan, ring, Plan::input_bytes);
        if (threadIdx.x == 32 * (Warps + 1)) copy_inputs(plan, ring, Plan::input_bytes);
    } else {
        if constexpr (WarpStrips > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        await_inputs();
        for (Piece piece; plan.next(piece);) {
            typename Plan::Sums sums = {};
            pin(sums);
            const u32 count = piece.end - piece.begin;
            with_layout(plan.segment.matrix.layout, [&]<class Tile>() {
                multiply_stages<Tile, WarpStrips, Tokens>(ring, count, warp, sums);
            });
            plan.finish(piece, warp, sums);
        }
    }
}
