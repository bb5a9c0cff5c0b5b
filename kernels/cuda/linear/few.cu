// A whole Linear in one kernel, for up to eight tokens whose inputs fit in shared memory.

#include "linear/few.cuh"

// The registers leave room for the blocks of a small kernel before or after this one.
extern "C" __global__ void __maxnreg__(HAS_TMA_DECODE ? 96 : 104)
    linear_few(const __grid_constant__ Parameters p) {
    const Segment& segment = p.products.own_segment();
    const u32 warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    const u32 tokens = p.products.tokens, strip_tiles = segment.matrix.strip_tiles;

    release_dependents();
    extern __shared__ __align__(128) u8 memory[];
    const Runs<warps> runs(segment);
    Feed feed(runs, warp, shared_address(memory), p.ring_bytes);
#if HAS_TMA_DECODE
    if (warp == warps) return feed.copy(runs, p.flight_bytes);
#endif
    p.input.prefetch_norm<threads>();
    const Shared shared(memory + p.ring_bytes, tokens, strip_tiles);
    Multiplier multiplier(runs, shared, warp, tokens);
    Result result(p.products, segment, runs, threadIdx.x);
    await_inputs();

    const u32 padded = strip_tiles * tile_cols;
    if (tokens == 1 && !p.input.norm) {
        stage<1, 10, false>(p.input, 1, padded, shared);
    } else if (tokens == 1) {
        stage<1, 3>(p.input, 1, padded, shared);
    } else if (tokens <= 3) {
        stage<3, 3>(p.input, tokens, padded, shared);
    } else {
        stage<8, 1>(p.input, tokens, padded, shared);
    }
    meet();
    with_layout(segment.matrix.layout, [&]<class Tile>() { multiplier.run<Tile>(feed, shared); });
#if HAS_TMA_DECODE
    feed.skip_rest();
#endif
    meet();

#pragma unroll 1
    for (u32 item = threadIdx.x; item < runs.strips * tokens * 8; item += threads) {
        if (item >= threads) result = Result(p.products, segment, runs, item);
        result.write(p, shared, item);
    }
}
