// few.cu for one token and a small matrix, in half of a multiprocessor's registers. It can then start
// beside the kernel before it, and have the whole matrix in its ring by the time that the input
// exists. The warp that copies also writes the results, which spares the others' registers.

#define SPARE_REGISTERS
#include "linear/few.cuh"

DEVICE void write_results(const Parameters& p, const Segment& segment, const Runs<warps>& runs,
                          const Shared& shared) {
    const u32 lane = threadIdx.x % 32, items = runs.strips * 8;
    const Result first(p.products, segment, runs, lane);
    Result next(p.products, segment, runs, 32 + lane);
    await_inputs();
    asm volatile("bar.sync 2, %0;" ::"n"(threads + 32) : "memory");
    if (lane < items) first.write(p, shared, lane);
#pragma unroll 1
    for (u32 item = 32 + lane; item < items; item += 32) {
        if (item >= 64) next = Result(p.products, segment, runs, item);
        next.write(p, shared, item);
    }
}

extern "C" __global__ void __maxnreg__(64) linear_one(const __grid_constant__ Parameters p) {
    const Segment& segment = p.products.own_segment();
    const u32 warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    const u32 strip_tiles = segment.matrix.strip_tiles;

    release_dependents();
    extern __shared__ __align__(128) u8 memory[];
    const Runs<warps> runs(segment);
    Feed feed(runs, warp, shared_address(memory), p.ring_bytes);
    const Shared shared(memory + p.ring_bytes, 1, strip_tiles);
    if (warp == warps) {
        feed.copy(runs, p.flight_bytes);
        return write_results(p, segment, runs, shared);
    }
    p.input.prefetch_norm<threads>();
    Multiplier multiplier(runs, shared, warp, 1);
    await_inputs();

    stage<1, 3>(p.input, 1, strip_tiles * tile_cols, shared);
    meet();
    with_layout(segment.matrix.layout, [&]<class Tile>() { multiplier.run<Tile>(feed, shared); });
    asm volatile("bar.arrive 2, %0;" ::"n"(threads + 32) : "memory");
    feed.skip_rest();
}
