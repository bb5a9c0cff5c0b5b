// The 8-bit GEMM on sm_90a. Two blocks form a cluster, and each takes 128 of a block tile's rows and
// fetches half of its inputs for both. One warp fills a ring, and two warpgroups multiply.
//
// Along K it goes by groups of tiles that share their scales, and the schedule counts a group as one
// tile. A group takes one stage for its weights, and then one for the inputs of each 128 tokens.
#pragma once

#include "linear/ring.cuh"
#include "linear/stream_k.cuh"
#include "linear/wgmma.cuh"
#include "narrow/byte_tile.cuh"
#include "narrow/numbers.cuh"


constexpr u32 pair_blocks = 2, byte_wgmma_warps = 8, byte_wgmma_threads = 384;

// Arrives at the barrier in the same place of a block of this cluster.
DEVICE void arrive_in_block(Barrier barrier, u32 block) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier.address),
        "r"(block)
        : "memory");
}

// `copy_bulk` into both blocks of a pair, which completes on the barrier of each.
DEVICE void copy_to_pair(u32 to, const void* from, u32 bytes, Barrier barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier.address), "h"(u16(3))
        : "memory");
}

DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <class Numbers>
struct ByteStage {
    static constexpr u32 tokens = 128, tile_codes = tokens * tile_cols;
    // A stage of inputs has each tile's codes, and then the scales.
    static constexpr u32 codes = Numbers::group_tiles * tile_codes, scales = 4 * tokens;
    static constexpr u32 weights = byte_wgmma_warps * Numbers::group_tiles * ByteTile::bytes;
    static_assert(codes + scales <= weights);
    static constexpr u32 bytes = (weights + 1023) & ~1023;
};

// A warp tells both blocks that it has read the stage.
DEVICE void leave_pair_stage(Ring& ring) {
    __syncwarp();
    if (threadIdx.x % 32 < pair_blocks) arrive_in_block(ring.read(), threadIdx.x % 32);
    ring.advance();
}

// The warpgroups start their products in turn. Left alone, they often multiply at once and then
// scale at once.
DEVICE void await_turn() { named_sync<256>(1 + threadIdx.x / 128); }

DEVICE void pass_turn() { named_arrive<256>(2 - threadIdx.x / 128); }

// Adds the products of a group's weights and a stage of inputs, 64 tokens at a time. While one
// warpgroup scales its products, the other has the tensor cores.
template <class Numbers>
DEVICE void multiply_stage(const ByteTile (&tiles)[Numbers::group_tiles], Ring& ring,
                           u32 (&products)[32], float (*sums)[4]) {
    using Stage = ByteStage<Numbers>;
    ring.inputs_in().wait(ring.phase);
    const u32 codes = ring.address() / 16;
    const InShared scales = {ring.address() + Stage::codes + threadIdx.x % 4 * 16};
#pragma unroll
    for (int part = 0; part < 2; ++part, sums += 8) {
        u32 token_scales[16];
#pragma unroll
        for (int i = 0; i < 4; ++i) (scales + 256 * part + 64 * i).template read<4>(token_scales + 4 * i);
        pin(products);
        await_turn();
        wgmma_fence();
        const u32 first = codes + 64 * tile_cols / 16 * part;
        Numbers::template wgmma<false>(products, tiles[0].words, swizzled_rows(first));
#pragma unroll
        for (int i = 1; i < 4 * Numbers::group_tiles; ++i) {
            const u64 b = swizzled_rows(first + i / 4 * Stage::tile_codes / 16 + i % 4 * 2);
            Numbers::template wgmma<true>(products, tiles[i / 4].words + i % 4 * 4, b);
        }
        wgmma_commit();
        pass_turn();
        wgmma_wait<0>();
        pin(products);
        if (part == 1) leave_pair_stage(ring);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            const float product = Numbers::from_wgmma(products[i]) * tiles[0].scales[i / 2 % 2];
            float& sum = sums[i / 4][i % 4];
            sum = fmaf(product, __uint_as_float(token_scales[i / 4 * 2 + i % 2]), sum);
            pin(sum);
        }
    }
}

// Multiplies the next `count` groups, whose weights take `group_bytes` for each row block.
template <class Numbers, int Tokens>
DEVICE void multiply_groups(Ring& ring, u32 count, u32 warp, u32 group_bytes,
                            float (&sums)[Tokens / 8][4]) {
    u32 products[32] = {};
#pragma unroll 1
    do {
        ByteTile tiles[Numbers::group_tiles];
        ring.inputs_in().wait(ring.phase);
#pragma unroll
        for (int i = 0; i < Numbers::group_tiles; ++i) {
            tiles[i].load({ring.address() + warp * group_bytes + i * ByteTile::bytes}, threadIdx.x % 32,
                          Numbers::group_tiles > 1 || group_bytes == ByteTile::bytes);
            pin(tiles[i].words);
        }
        leave_pair_stage(ring);
#pragma unroll
        for (int first = 0; first < Tokens; first += ByteStage<Numbers>::tokens) {
            multiply_stage<Numbers>(tiles, ring, products, sums + first / 8);
        }
    } while (--count > 0);
}

// A warp fills the ring. A lane for each row block copies weights, and the first lane inputs too.
template <class Numbers, int Tokens, class Schedule>
DEVICE void fill_ring(Schedule schedule, Ring ring) {
    using Stage = ByteStage<Numbers>;
    constexpr u32 tile_bytes = input_tile_token_bytes * Tokens, half = Stage::codes / pair_blocks;
    const u32 lane = threadIdx.x % 32, block = blockIdx.x % pair_blocks;
    const u32 group_bytes = schedule.segment.matrix.tile_bytes;
    // This block's half of the codes is one tile's, or half of its tokens'.
    const u32 own_codes = block * (Numbers::group_tiles > 1 ? tile_bytes : half);
    for (Piece piece; schedule.next(piece);) {
        const u8* weights = schedule.weights(piece, block * byte_wgmma_warps + lane);
        const u8* inputs = schedule.inputs(piece, Numbers::group_tiles * tile_bytes);
        for (u32 left = piece.end - piece.begin; left > 0; --left) {
            ring.read().wait(ring.phase ^ 1);
            if (lane == 0) ring.inputs_in().arrive_and_expect(byte_wgmma_warps * group_bytes);
            __syncwarp();
            if (lane < byte_wgmma_warps) {
                copy_bulk(ring.address() + lane * group_bytes, weights, group_bytes, ring.inputs_in());
            }
            ring.advance();
#pragma unroll
            for (u32 first = 0; first < Tokens; first += Stage::tokens) {
                ring.read().wait(ring.phase ^ 1);
                if (lane == 0) {
                    const Barrier full = ring.inputs_in();
                    full.arrive_and_expect(Stage::codes + Stage::scales);
                    copy_to_pair(ring.address() + block * half, inputs + own_codes + tile_cols * first,
                                 half, full);
                    copy_bulk(ring.address() + Stage::codes, inputs + tile_cols * Tokens + 4 * first,
                              Stage::scales, full);
                }
                __syncwarp();
                ring.advance();
            }
            weights += group_bytes, inputs += Numbers::group_tiles * tile_bytes;
        }
    }
}

template <class Numbers, int Tokens>
DEVICE void byte_gemm_wgmma(const GemmParameters& p) {
    constexpr u32 warps = byte_wgmma_warps;
    using Schedule = StreamKSchedule<pair_blocks * warps, 1, Tokens, pair_blocks>;
    // Asking again is cheaper than keeping the answer in a register.
    const auto own_warp = [] { return __shfl_sync(all_lanes, threadIdx.x / 32, 0); };
    extern __shared__ __align__(1024) u8 memory[];
    Ring ring(shared_address(memory), p.shared_bytes, ByteStage<Numbers>::bytes);
    // A stage is filled again once both blocks have read it.
    ring.init(pair_blocks * warps);
    cluster_sync();
    release_dependents();
    // The kernel before this one may have written the weights too.
    await_inputs();

    if (own_warp() >= warps) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (own_warp() == warps) fill_ring<Numbers, Tokens>(Schedule(p), ring);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        Schedule schedule(p);
        if (own_warp() >= 4) pass_turn();
        for (Piece piece; schedule.next(piece);) {
            typename Schedule::Sums sums = {};
            multiply_groups<Numbers, Tokens>(ring, piece.end - piece.begin, own_warp(),
                                             schedule.segment.matrix.tile_bytes, sums[0]);
            schedule.epilogue(piece, blockIdx.x % pair_blocks * warps + own_warp(), sums);
        }
        if (own_warp() < 4) await_turn();
    }
    // A block's barriers must outlast its partner's arrivals.
    cluster_sync();
}
