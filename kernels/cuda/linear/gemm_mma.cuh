// GEMM with block tiles of 128 rows, by mma.sync and cp.async, in 99 KB of shared memory.
#pragma once

#include "linear/packed_input.cuh"
#include "linear/stream_k.cuh"

constexpr int mma_warps = 8, mma_threads = 32 * mma_warps, mma_shared_bytes = 99 << 10;

// Inputs in bf16, for weights of any format.
template <int Tokens>
struct Bf16Inputs {
    // The input that goes with one weight tile.
    static constexpr int bytes = 2 * tile_cols * Tokens;

    template <class Body>
    static DEVICE void with_tile(const DeviceMatrix& matrix, Body body) {
        with_layout(matrix.layout, body);
    }

    // Adds the products of one weight tile and two slabs of input in shared memory.
    template <class Tile>
    static DEVICE void multiply(const Tile& tile, u32 packed_input, float (&sums)[Tokens / 8][4]) {
        multiply_steps([&](int step, u32(&a)[4]) { tile.template decode<Scaler::one_lane>(step, a); }, packed_input, sums);
        if constexpr (HasLowTerm<Tile>) {
            const auto low_term = [&](int step, u32(&a)[4]) { tile.codes.low_term(step, a); };
            // It is zero in the many F16 files that were made from bf16.
            u32 bits = 0, a[4];
#pragma unroll
            for (int step = 0; step < tile_steps; ++step) {
                low_term(step, a);
                bits |= a[0] | a[1] | a[2] | a[3];
            }
            if (__any_sync(all_lanes, bits != 0)) multiply_steps(low_term, packed_input, sums);
        }
    }

private:
    template <class Decode>
    static DEVICE void multiply_steps(Decode decode, u32 packed_input, float (&sums)[Tokens / 8][4]) {
        const u32 lane = threadIdx.x % 32;
#pragma unroll
        for (int step = 0; step < tile_steps; step += 2) {
            u32 a[2][4], b[4];
            decode(step, a[0]);
            decode(step + 1, a[1]);
            const u32 row =
                packed_input + packed_offset(Tokens, lane % 8, 16 * step + lane / 8 * 8);
#pragma unroll
            for (int n_tile = 0; n_tile < Tokens / 8; ++n_tile) {
                ldmatrix(b, row + 8 * 128 * n_tile);
                mma_bf16(sums[n_tile], a[0], b[0], b[1]);
                mma_bf16(sums[n_tile], a[1], b[2], b[3]);
            }
        }
    }
};

template <int Bytes, int Threads>
DEVICE void copy_async(u32 to, const u8* from, u32 thread) {
#pragma unroll
    for (int first = 0; first < Bytes; first += 16 * Threads) {
        const u32 offset = first + 16 * thread;
        if (first + 16 * Threads <= Bytes || offset < Bytes) {
            copy_async16(to + offset, from + offset);
        }
    }
}

template <int Tokens, class Inputs = Bf16Inputs<Tokens>>
DEVICE void gemm_mma(const GemmParameters& p) {
    using Schedule = StreamKSchedule<mma_warps, 1, Tokens>;
    extern __shared__ __align__(128) u8 memory[];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, ring = shared_address(memory);
    Schedule schedule(p);
    Piece piece;
    bool more = schedule.next(piece);
    if (more && lane == 0) {
        const u32 tiles = min(piece.end - piece.begin, 4);
        prefetch_weights(schedule.weights(piece, warp), tiles * schedule.segment.matrix.tile_bytes);
    }
    release_dependents();
    await_inputs();

    for (; more; more = schedule.next(piece)) {
        typename Schedule::Sums sums = {};
        const u8 *weights = schedule.weights(piece, warp),
                 *inputs = schedule.inputs(piece, Inputs::bytes);
        const int count = piece.end - piece.begin;
        Inputs::with_tile(schedule.segment.matrix, [&]<class Tile>() {
            constexpr int stage_bytes = Inputs::bytes + mma_warps * Tile::bytes;
            constexpr int fitting = mma_shared_bytes / stage_bytes;
            constexpr int stages = fitting < 6 ? fitting : 6;
            const u32 own_tile = Inputs::bytes + warp * Tile::bytes;
            // The stage that is filled in one turn is the one that was read in the turn before.
            u32 filling = 0;
#pragma unroll 1
            for (int index = 1 - stages; index < count; ++index) {
                copy_async_wait<stages - 2>();
                __syncthreads();
                if (index + stages - 1 < count) {
                    copy_async<Inputs::bytes, mma_threads>(ring + filling, inputs, threadIdx.x);
                    copy_async<Tile::bytes, 32>(ring + filling + own_tile, weights, lane);
                    inputs += Inputs::bytes;
                    weights += Tile::bytes;
                }
                copy_async_commit();
                filling = filling == (stages - 1) * stage_bytes ? 0 : filling + stage_bytes;
                if (index < 0) continue;
                Tile tile(schedule.segment.matrix);
                tile.load(InShared{ring + filling + own_tile}, lane);
                Inputs::multiply(tile, ring + filling, sums[0]);
            }
        });
        schedule.epilogue(piece, warp, sums);
    }
}
