// Begins a step: fetches its tables and its selection from pinned host memory. As a kernel it is part
// of the step's graph, which a copy of changing size could not be. crates/cuda/src/mailbox.rs is the
// other side.
#include "common.cuh"

constexpr u32 threads = 256;
// Loads that a thread has under way at once, since each takes a round trip over the link.
constexpr u32 batch = 8;

// Its first word is its length in words. Both places have room for a piece for each thread, at least.
struct Parcel {
    const uint4* from;
    uint4* to;
};

struct Parameters {
    Parcel parcels[2];
};

// A block for each parcel. Later kernels read the tables before `await_inputs`, so the next one must
// not overlap this.
extern "C" __global__ void __launch_bounds__(threads)
    fetch_parcels(const __grid_constant__ Parameters p) {
    const Parcel parcel = p.parcels[blockIdx.x];
    // The first pieces are asked for before the length is known, and are usually all that there is.
    // The host wrote them before the launch, so ordinary loads will do. Uncached ones take 7 µs more.
    const uint4 first = parcel.from[threadIdx.x];
    const u32 count = (parcel.from->x + 3) / 4;
    parcel.to[threadIdx.x] = first;
    for (u32 start = threads + threadIdx.x; start < count; start += batch * threads) {
        uint4 pieces[batch];
#pragma unroll
        for (u32 i = 0; i < batch; ++i) {
            if (start + i * threads < count) pieces[i] = parcel.from[start + i * threads];
        }
#pragma unroll
        for (u32 i = 0; i < batch; ++i) {
            if (start + i * threads < count) parcel.to[start + i * threads] = pieces[i];
        }
    }
}
