// The two warps of a patch kernel that follow its schedule and fill its rings with bulk copies.
#pragma once

#include "linear/ring.cuh"
#include "linear/schedule.cuh"

// Each stage gets a tile of each strip, from `offset` on.
template <class Plan>
DEVICE void copy_weights(Plan plan, const Ring& ring, u32 offset) {
    const u32 lane = threadIdx.x % 32, tile_bytes = plan.segment.matrix.tile_bytes;
    WeightCopier copier(ring, plan.p.flight_bytes, Plan::strips * tile_bytes);
    for (Piece piece; plan.next(piece);) {
        const u8* from = plan.weights(piece, lane);
        for (u32 index = piece.begin; index < piece.end; ++index, from += tile_bytes) {
            const u32 bytes = lane < Plan::strips ? tile_bytes : 0;
            copier.copy(offset + lane * tile_bytes, from, bytes);
        }
    }
}

// One thread calls this. Each tile's inputs fill `stages` stages with `bytes` each.
template <class Plan>
DEVICE void copy_inputs(Plan plan, Ring ring, u32 bytes, u32 stages = 1) {
    await_inputs();
    for (Piece piece; plan.next(piece);) {
        const u8* from = plan.inputs(piece, stages * bytes);
        for (u32 left = (piece.end - piece.begin) * stages; left > 0; --left, from += bytes) {
            ring.read().wait(ring.lap ^ 1);
            ring.inputs_in().arrive_and_expect(bytes);
            copy_bulk(ring.address(), from, bytes, ring.inputs_in());
            ring.advance();
        }
    }
}
