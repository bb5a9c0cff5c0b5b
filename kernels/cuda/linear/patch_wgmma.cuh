// Linear by patches on sm_90a. One warp copies weights and one copies inputs into a ring in shared
// memory; two warpgroups decode the weights into registers and multiply with wgmma.
#pragma once

#include "linear/hopper.cuh"
#include "linear/schedule.cuh"

// One warp's place in the ring.
template <class Plan>
struct Ring {
    static constexpr u32 most_stages = 16, barrier_bytes = 16 * most_stages;
    u32 start, stage_bytes, stages, barriers;
    u32 stage = 0, lap = 0;

    DEVICE Ring(const Plan& plan) {
        extern __shared__ __align__(1024) u8 memory[];
        start = shared_address(memory);
        stage_bytes = (Plan::input_bytes + Plan::strips * plan.segment.matrix.tile_bytes + 1023) & ~1023;
        stages = min((plan.p.shared_bytes - barrier_bytes) / stage_bytes, most_stages);
        barriers = start + stages * stage_bytes;
    }

    DEVICE u32 inputs() const { return start + stage * stage_bytes; }
    DEVICE u32 weights() const { return inputs() + Plan::input_bytes; }
    DEVICE Barrier full() const { return {barriers + 16 * stage}; }
    DEVICE Barrier empty() const { return {barriers + 16 * stage + 8}; }

    DEVICE void advance() {
        if (++stage == stages) stage = 0, lap ^= 1;
    }
};

// Does not wait for the kernel before, so the ring is full of weights by the time that it ends.
template <class Plan>
DEVICE void copy_weights(Plan plan, Ring<Plan> ring) {
    const u32 lane = threadIdx.x % 32, tile_bytes = plan.segment.matrix.tile_bytes;
    for (Piece piece; plan.next(piece);) {
        const u8* from = plan.weights(piece, lane);
        for (u32 index = piece.begin; index < piece.end; ++index, from += tile_bytes) {
            ring.empty().wait(ring.lap ^ 1);
            if (lane == 0) ring.full().expect(Plan::strips * tile_bytes);
            __syncwarp();
            if (lane < Plan::strips) {
                copy_bulk(ring.weights() + lane * tile_bytes, from, tile_bytes, ring.full());
            }
            ring.advance();
        }
    }
}

template <class Plan>
DEVICE void copy_inputs(Plan plan, Ring<Plan> ring) {
    await_inputs();
    for (Piece piece; plan.next(piece);) {
        const u8* from = plan.inputs(piece);
        for (u32 index = piece.begin; index < piece.end; ++index, from += Plan::input_bytes) {
            ring.empty().wait(ring.lap ^ 1);
            ring.full().expect(Plan::input_bytes);
            copy_bulk(ring.inputs(), from, Plan::input_bytes, ring.full());
            ring.advance();
        }
    }
}

// Multiplies the next `count` stages. A batch of steps is decoded while the one before it runs.
template <class Tile, int WarpStrips, int Tokens, class Ring>
DEVICE void multiply_stages(Ring& ring, u32 count, u32 warp,
                            float (&sums)[WarpStrips][Tokens / 8][4]) {
    constexpr int batch = WarpStrips == 1 && Tokens < 64 ? 4 : 2;
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    do {
        ring.full().wait(ring.lap);
        const InShared weights = {ring.weights() + warp * WarpStrips * Tile::bytes};
        const u32 panels = ring.inputs() / 16;
#pragma unroll
        for (int first = 0; first < tile_steps; first += batch) {
            u32 a[WarpStrips][batch][4];
#pragma unroll
            for (int strip = 0; strip < WarpStrips; ++strip) {
                // Only the words that this batch uses are really loaded.
                Tile tile;
                tile.load(weights + strip * Tile::bytes, lane);
#pragma unroll
                for (int i = 0; i < batch; ++i) tile.decode(first + i, a[strip][i]);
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
        if (lane == 0) ring.empty().arrive();
        ring.advance();
    } while (--count > 0);
    pin(sums);
}

// With two strips to a warp, the block has a whole third warpgroup, which gives up its registers.
template <int WarpStrips, int Tokens>
DEVICE void patches_by_wgmma(const PatchParameters& p) {
    using Plan = Schedule<WarpStrips, Tokens>;
    const u32 warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    Plan plan(p);
    Ring<Plan> ring(plan);
    if (threadIdx.x < ring.stages) {
        Ring<Plan> own = ring;
        own.stage = threadIdx.x;
        own.full().init(2);
        own.empty().init(patch_warps);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    release_dependents();

    if (warp >= patch_warps) {
        if constexpr (WarpStrips > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == patch_warps) copy_weights(plan, ring);
        if (threadIdx.x == 32 * (patch_warps + 1)) copy_inputs(plan, ring);
    } else {
        if constexpr (WarpStrips > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        await_inputs();
        for (Piece piece; plan.next(piece);) {
            typename Plan::Sums sums = {};
            pin(sums);
            with_layout(plan.segment.matrix.layout, [&]<class Tile>() {
                multiply_stages<Tile, WarpStrips, Tokens>(ring, piece.end - piece.begin, warp, sums);
            });
            plan.finish(piece, warp, sums);
        }
    }
}
