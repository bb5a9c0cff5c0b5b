// A GEMM's two producer warps, which follow its schedule and fill its rings with bulk copies (TMA).
#pragma once

#include "linear/ring.cuh"
#include "linear/stream_k.cuh"

// Each stage gets a tile of each row block, from `offset` on.
template <class Schedule>
DEVICE void copy_weights(Schedule schedule, const Ring& ring, u32 offset) {
    const u32 lane = threadIdx.x % 32, tile_bytes = schedule.segment.matrix.tile_bytes;
    WeightProducer producer(ring, schedule.p.in_flight_bytes, Schedule::row_blocks * tile_bytes);
    for (Piece piece; schedule.next(piece);) {
        const u8* from = schedule.weights(piece, lane);
        for (u32 index = piece.begin; index < piece.end; ++index, from += tile_bytes) {
            const u32 bytes = lane < Schedule::row_blocks ? tile_bytes : 0;
            producer.copy(offset + lane * tile_bytes, from, bytes);
        }
    }
}

// One thread calls this. Each tile's inputs fill `stages` stages with `bytes` each.
template <class Schedule>
DEVICE void copy_inputs(Schedule schedule, Ring ring, u32 bytes, u32 stages = 1) {
    await_inputs();
    for (Piece piece; schedule.next(piece);) {
        const u8* from = schedule.inputs(piece, stages * bytes);
        for (u32 left = (piece.end - piece.begin) * stages; left > 0; --left, from += bytes) {
            ring.read().wait(ring.phase ^ 1);
            ring.inputs_in().arrive_and_expect(bytes);
            copy_bulk(ring.address(), from, bytes, ring.inputs_in());
            ring.advance();
        }
    }
}
