// What the host asks of `offload_fetch`. crates/cuda/src/offload/fetch.rs declares the same record.
#pragma once

#include "common.cuh"

// In a table of slots: the expert is not on the card.
constexpr u32 absent = ~0u;

// Brings one expert's weights, or one Linear's, into a slot.
struct FetchOrder {
    // In pinned host memory, or in a staging buffer.
    const u8* record;
    u32 slot;
    // The places in the table of slots of the expert that comes, and of the one that goes.
    u32 admitted, evicted;
    u32 padding;
};
