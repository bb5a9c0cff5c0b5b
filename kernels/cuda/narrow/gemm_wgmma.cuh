// The 8-bit GEMM on sm_90a. Two blocks form a cluster, and each takes 128 of a block tile's rows and
// fetches half of its inputs for both. Two warps fill a ring, and two warpgroups multiply.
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

// One tile's products with 64 tokens, on their way from the tensor cores to the sums.
template <class Numbers>
struct Products {
    u32 values[32] = {};

    // `codes` is the address of the inputs, over 16.
    DEVICE void start(const ByteTile& tile, u32 codes) {
        pin(values);
        wgmma_fence();
        Numbers::template wgmma<false>(values, tile.words, swizzled_rows(codes));
#pragma unroll
        for (int i = 1; i < 4; ++i) {
            Numbers::template wgmma<true>(values, tile.words + 4 * i, swizzled_rows(codes + 2 * i));
        }
        wgmma_commit();
    }

    // Waits until at most `Later` products are under way, and adds these.
    template <int Later>
    DEVICE void add_to(float (*sums)[4], const float (&row_scales)[2], InShared token_scales) {
        u32 scales[4][4];
        token_scales.read<4>(scales[0]);
        wgmma_wait<Later>();
        pin(values);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            if (i % 8 == 0 && i < 24) (token_scales + 8 * i + 64).read<4>(scales[i / 8 + 1]);
            const float product = Numbers::from_wgmma(values[i]) * row_scales[i / 2 % 2];
            float& sum = sums[i / 4][i % 4];
            sum = fmaf(product, __uint_as_float(scales[i / 8][i / 4 % 2 * 2 + i % 2]), sum);
            pin(sum);
        }
    }
};

// Multiplies the next `count` stages, in parts of 64 tokens. Scaling a part takes about as long as
// multiplying it, so each is scaled while the next is multiplied.
template <class Numbers, int Tokens>
DEVICE void multiply_byte_stages(Ring& ring, u32 count, u32 warp, u32 tile_bytes,
                                 float (&sums)[Tokens / 8][4]) {
    constexpr int parts = Tokens / 64;
    static_assert(parts % 2 == 0);
    const u32 lane = threadIdx.x % 32;
    const auto token_scales = [&](u32 stage, int part) {
        return InShared{stage + tile_cols * Tokens + 256 * part + lane % 4 * 16};
    };
    Products<Numbers> products[2];
    // A stage's last part is scaled in the next turn. Before the first stage, it is all zeros.
    Ring last = ring;
    float last_scales[2] = {};
    const auto end_last_stage = [&]<int Later>() {
        products[1].template add_to<Later>(sums + 8 * (parts - 1), last_scales,
                                       token_scales(last.address(), parts - 1));
        __syncwarp();
        if (lane < pair_blocks && last.stage != ring.stage) arrive_in_block(last.read(), lane);
    };
#pragma unroll 1
    do {
        // The shuffle tells the compiler that every lane has the same value.
        const u32 stage = ring.address(), codes = __shfl_sync(all_lanes, stage / 16, 0);
        ring.inputs_in().wait(ring.phase);
        ByteTile tile;
        tile.load({stage + input_tile_token_bytes * Tokens + warp * tile_bytes}, lane,
                  tile_bytes == ByteTile::bytes);
        pin(tile.words);
        products[0].start(tile, codes);
        end_last_stage.template operator()<1>();
#pragma unroll
        for (int part = 0; part + 1 < parts; ++part) {
            products[(part + 1) % 2].start(tile, codes + 64 * tile_cols / 16 * (part + 1));
            products[part % 2].template add_to<1>(sums + 8 * part, tile.scales, token_scales(stage, part));
        }
        // With products under way across the loop's end, ptxas would serialise them all.
        wgmma_wait<0>();
        pin(tile.words);
        pin(products[1].values);
        last = ring;
        last_scales[0] = tile.scales[0], last_scales[1] = tile.scales[1];
        ring.advance();
    } while (--count > 0);
    end_last_stage.template operator()<0>();
}

// A lane copies the tiles of one row block to `offset` in each stage.
template <class Schedule>
DEVICE void copy_row_block(Schedule schedule, Ring ring, u32 row_block, u32 offset) {
    const u32 tile_bytes = schedule.segment.matrix.tile_bytes;
    for (Piece piece; schedule.next(piece);) {
        const u8* from = schedule.weights(piece, row_block);
        for (u32 left = piece.end - piece.begin; left > 0; --left, from += tile_bytes) {
            ring.read().wait(ring.phase ^ 1);
            copy_bulk(ring.address() + offset, from, tile_bytes, ring.inputs_in());
            ring.advance();
        }
    }
}

// One thread copies this block's half of the inputs, and tells the barrier of all a stage's bytes.
template <int Tokens, class Schedule>
DEVICE void copy_half_of_inputs(Schedule schedule, Ring ring) {
    constexpr u32 bytes = input_tile_token_bytes * Tokens, half = bytes / pair_blocks;
    const u32 offset = blockIdx.x % pair_blocks * half;
    for (Piece piece; schedule.next(piece);) {
        const u8* from = schedule.inputs(piece, bytes) + offset;
        for (u32 left = piece.end - piece.begin; left > 0; --left, from += bytes) {
            ring.read().wait(ring.phase ^ 1);
            const Barrier full = ring.inputs_in();
            full.arrive_and_expect(bytes + byte_wgmma_warps * schedule.segment.matrix.tile_bytes);
            copy_to_pair(ring.address() + offset, from, half, full);
            ring.advance();
        }
    }
}

template <class Numbers, int Tokens>
DEVICE void byte_gemm_wgmma(const GemmParameters& p) {
    constexpr u32 warps = byte_wgmma_warps;
    using Schedule = StreamKSchedule<pair_blocks * warps, 1, Tokens, pair_blocks>;
    const u32 warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    extern __shared__ __align__(1024) u8 memory[];
    // A stage holds an input tile, and then a tile of each row block.
    constexpr u32 stage_bytes = input_tile_token_bytes * Tokens + warps * ByteTile::bytes;
    Ring ring(shared_address(memory), p.shared_bytes, (stage_bytes + 1023) & ~1023);
    // A stage is filled again once both blocks have read it.
    ring.init(pair_blocks * warps);
    cluster_sync();
    release_dependents();
    // The kernel before this one may have written the weights too.
    await_inputs();

    if (warp >= warps) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        const Schedule schedule(p);
        if (const u32 index = threadIdx.x - 32 * warps; index < warps) {
            const u32 tile_bytes = schedule.segment.matrix.tile_bytes;
            copy_row_block(schedule, ring, blockIdx.x % pair_blocks * warps + index,
                           input_tile_token_bytes * Tokens + index * tile_bytes);
        }
        if (threadIdx.x == 32 * (warps + 1)) copy_half_of_inputs<Tokens>(schedule, ring);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        Schedule schedule(p);
        for (Piece piece; Schedule(schedule).next(piece);) {
            typename Schedule::Sums sums = {};
            multiply_byte_stages<Numbers, Tokens>(ring, piece.end - piece.begin, warp,
                                                  schedule.segment.matrix.tile_bytes, sums[0]);
            // Registers are short, so the piece is worked out anew. The shuffles hide that it is the same.
            schedule.next_whole = __shfl_sync(all_lanes, schedule.next_whole, 0);
            schedule.next_tile = __shfl_sync(all_lanes, schedule.next_tile, 0);
            schedule.next(piece);
            schedule.epilogue(piece, blockIdx.x % pair_blocks * warps + warp, sums);
        }
    }
    // A block's barriers must outlast its partner's arrivals.
    cluster_sync();
}
