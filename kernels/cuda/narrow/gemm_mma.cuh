// The 8-bit GEMM by mma.sync and cp.async, in 99 KB of shared memory.
#pragma once

#include "linear/stream_k.cuh"
#include "narrow/byte_tile.cuh"
#include "narrow/numbers.cuh"

constexpr u32 byte_gemm_warps = 8, byte_mma_threads = 32 * byte_gemm_warps;

// Weights that are bytes in memory: FP8, or INT8 from expand.cu.
struct StoredBytes {
    static constexpr u32 max_tile_bytes = ByteTile::bytes;

    static DEVICE ByteTile read(const DeviceMatrix& matrix, InShared memory) {
        ByteTile tile;
        tile.load(memory, threadIdx.x % 32, matrix.tile_bytes == ByteTile::bytes);
        return tile;
    }
};

// `Threads` threads start a copy of `bytes`, which are at most `MaxBytes`.
template <u32 Threads, u32 MaxBytes>
DEVICE void start_copy(u32 to, const u8* from, u32 bytes) {
#pragma unroll
    for (u32 first = 0; first < MaxBytes; first += 16 * Threads) {
        const u32 at = first + threadIdx.x % Threads * 16;
        if (at < bytes) copy_async16(to + at, from + at);
    }
}

template <class Numbers, class Weights, int WarpRowBlocks, int Tokens>
DEVICE void byte_gemm_mma(const GemmParameters& p) {
    using Schedule = StreamKSchedule<byte_gemm_warps, WarpRowBlocks, Tokens>;
    // A stage holds an input tile, and then a tile of each row block.
    constexpr u32 input_bytes = input_tile_token_bytes * Tokens, slot = Weights::max_tile_bytes;
    constexpr int stage_bytes = input_bytes + Schedule::row_blocks * slot;
    constexpr int stages = (99 << 10) / stage_bytes;
    static_assert(stages >= 2);
    extern __shared__ __align__(128) u8 memory[];
    const u32 warp = threadIdx.x / 32, ring = shared_address(memory);
    const u32 own_tiles = input_bytes + warp * WarpRowBlocks * slot;
    Schedule schedule(p);
    const DeviceMatrix& matrix = schedule.segment.matrix;
    release_dependents();
    await_inputs();

    for (Piece piece; schedule.next(piece);) {
        typename Schedule::Sums sums = {};
        const u8 *inputs = schedule.inputs(piece, input_bytes), *weights[WarpRowBlocks];
#pragma unroll
        for (int i = 0; i < WarpRowBlocks; ++i) {
            weights[i] = schedule.weights(piece, warp * WarpRowBlocks + i);
        }
        const int count = piece.end - piece.begin;
        // The stage that is filled in one turn is the one that was read in the turn before.
        u32 stage = ring;
#pragma unroll 1
        for (int index = 1 - stages; index < count; ++index) {
            copy_async_wait<stages - 2>();
            __syncthreads();
            if (index + stages - 1 < count) {
                start_copy<byte_mma_threads, input_bytes>(stage, inputs, input_bytes);
                inputs += input_bytes;
#pragma unroll
                for (int i = 0; i < WarpRowBlocks; ++i) {
                    start_copy<32, slot>(stage + own_tiles + i * slot, weights[i], matrix.tile_bytes);
                    weights[i] += matrix.tile_bytes;
                }
            }
            copy_async_commit();
            stage = stage == ring + (stages - 1) * stage_bytes ? ring : stage + stage_bytes;
            if (index < 0) continue;
            ByteTile tiles[WarpRowBlocks];
#pragma unroll
            for (int i = 0; i < WarpRowBlocks; ++i) {
                tiles[i] = Weights::read(matrix, {stage + own_tiles + i * slot});
            }
            multiply_bytes<Numbers, 32>(tiles, stage, stage + tile_cols * Tokens,
                                        p.products.tokens - piece.first_token, sums);
        }
        schedule.epilogue(piece, warp, sums);
    }
}
