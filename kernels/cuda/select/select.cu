// Top-k and a target's log-probability, for each row of logits. Each block ranks a slice of one
// row, and the last to finish merges the slices.
#include "tables.cuh"

constexpr u32 threads = 256;
constexpr u32 thread_logits = 16;
constexpr u32 tile = threads * thread_logits;
constexpr u32 max_top_k = 64;
constexpr u32 max_slices = 64;
// A thread also carries one of the best keys from the tiles before.
constexpr u32 thread_keys = thread_logits + 1;
// Neighbouring threads that count together.
constexpr u32 group = 4;
static_assert(group * max_top_k == threads && max_slices * max_top_k <= tile);

struct Parameters {
    View logits;
    const LogitsRecord* requests;
    u64* slice_best;
    float2* sums;
    u32* arrivals;
    u32* outputs;
    u32 output_words;
    u32 vocab;

    DEVICE u64* own_slice_best() const {
        return slice_best + u64{blockIdx.x} * gridDim.y * max_top_k;
    }
};

struct BiasParameters {
    View logits;
    const BiasRecord* biases;
    u64 count;
};

struct Shared {
    u64 group_best[max_top_k];
    u64 survivors[threads * thread_keys];
    u64 ranked[max_top_k];
    u64 threshold;
    u32 survivor_count;
    u32 is_last;
    float2 warp_totals[threads / 32];
};

// A sort key: the larger logit wins, and then the lower token. Zero stands for no candidate.
DEVICE u64 key_of(float logit, u32 token) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    return u64{bits >> 31 ? ~bits : bits | 0x80000000u} << 32 | ~token;
}

DEVICE u32 logit_bits(u64 key) {
    const u32 high = key >> 32;
    return high >> 31 ? high & 0x7fffffffu : ~high;
}

// Counts among `count` keys, of which each of a group's lanes looks at a quarter.
DEVICE u32 count_above(const u64* keys, u32 count, u64 key) {
    u32 above = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x % group; i < count; i += group) above += keys[i] > key;
    above += __shfl_xor_sync(all_lanes, above, 1);
    return above + __shfl_xor_sync(all_lanes, above, 2);
}

// Leaves the block's best `top_k` keys in `shared.ranked`.
DEVICE void rank(Shared& shared, const u64 (&keys)[thread_keys], u32 top_k) {
    u64 best = 0;
#pragma unroll
    for (u64 key : keys) best = max(best, key);
    best = max(best, __shfl_xor_sync(all_lanes, best, 1));
    best = max(best, __shfl_xor_sync(all_lanes, best, 2));
    __syncthreads();
    if (threadIdx.x < max_top_k) shared.ranked[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared.threshold = 1, shared.survivor_count = 0;
    shared.group_best[threadIdx.x / group] = best;
    __syncthreads();
    // `top_k` groups have a key that reaches this threshold, so no key below it can be among the
    // best.
    if (count_above(shared.group_best, max_top_k, best) == top_k - 1 && best != 0)
        shared.threshold = best;
    __syncthreads();
    const u64 threshold = shared.threshold;
#pragma unroll
    for (u64 key : keys) {
        if (key >= threshold) shared.survivors[atomicAdd(&shared.survivor_count, 1)] = key;
    }
    __syncthreads();
    const u32 count = shared.survivor_count;
    for (u32 first = 0; first < count; first += threads / group) {
        const u64 key = shared.survivors[min(first + threadIdx.x / group, count - 1)];
        const u32 place = count_above(shared.survivors, count, key);
        if (place < top_k) shared.ranked[place] = key;
    }
    __syncthreads();
}

// A total is a largest logit and the sum of exponentials relative to it. The empty one is finite,
// so that banned tokens never make infinity minus infinity.
constexpr float lowest = -3.0e38f;

DEVICE float2 block_total(Shared& shared, float2 own) {
    const auto warp_total = [](float2 total) {
        const float most = warp_max(total.x);
        return make_float2(most, warp_sum(total.y * __expf(total.x - most)));
    };
    const u32 lane = threadIdx.x % 32;
    own = warp_total(own);
    __syncthreads();
    if (lane == 0) shared.warp_totals[threadIdx.x / 32] = own;
    __syncthreads();
    return warp_total(lane < threads / 32 ? shared.warp_totals[lane] : make_float2(lowest, 0.0f));
}

DEVICE void rank_slice(const Parameters& p, Shared& shared, const LogitsRecord& request) {
    const float* logits = p.logits.row(blockIdx.x);
    float2 total = {lowest, 0.0f};
    u64 carried = 0;
    for (u32 first = blockIdx.y * tile; first < p.vocab; first += gridDim.y * tile) {
        float values[thread_logits];
        u64 keys[thread_keys];
#pragma unroll
        for (u32 i = 0; i < thread_logits; ++i) {
            const u32 token = first + i * threads + threadIdx.x;
            values[i] = token < p.vocab ? logits[token] : -INFINITY;
            keys[i] = token < p.vocab ? key_of(values[i], token) : 0;
        }
        if (request.target != no_target) {
            float most = total.x;
#pragma unroll
            for (float value : values) most = fmaxf(most, value);
            total = {most, total.y * __expf(total.x - most)};
#pragma unroll
            for (float value : values) total.y += __expf(value - most);
        }
        if (request.top_k > 0) {
            keys[thread_logits] = carried;
            rank(shared, keys, request.top_k);
            carried = threadIdx.x < request.top_k ? shared.ranked[threadIdx.x] : 0;
        }
    }
    if (threadIdx.x < request.top_k) {
        p.own_slice_best()[threadIdx.x * gridDim.y + blockIdx.y] = carried;
    }
    if (request.target != no_target) {
        total = block_total(shared, total);
        if (threadIdx.x == 0) p.sums[blockIdx.x * gridDim.y + blockIdx.y] = total;
    }
}

DEVICE void merge_slices(const Parameters& p, Shared& shared, const LogitsRecord& request) {
    u32* output = p.outputs + blockIdx.x * p.output_words;
    if (request.top_k > 0) {
        u64 keys[thread_keys] = {};
#pragma unroll
        for (u32 i = 0; i < thread_logits; ++i) {
            // The slices' best come first, and go to different groups.
            const u32 at = i * threads + threadIdx.x % group * max_top_k + threadIdx.x / group;
            if (at < gridDim.y * request.top_k) keys[i] = __ldcg(p.own_slice_best() + at);
        }
        rank(shared, keys, request.top_k);
        if (threadIdx.x < request.top_k) {
            output[1 + 2 * threadIdx.x] = ~u32(shared.ranked[threadIdx.x]);
            output[2 + 2 * threadIdx.x] = logit_bits(shared.ranked[threadIdx.x]);
        }
    }
    if (request.target != no_target) {
        float2 total = {lowest, 0.0f};
        if (threadIdx.x < gridDim.y) total = __ldcg(p.sums + blockIdx.x * gridDim.y + threadIdx.x);
        total = block_total(shared, total);
        if (threadIdx.x == 0) {
            const float logit = p.logits.row(blockIdx.x)[request.target];
            output[0] = __float_as_uint(logit - total.x - logf(total.y));
        }
    }
}

// Grid: x is rows of logits, y is slices.
extern "C" __global__ void __launch_bounds__(threads) select_top_k(const Parameters p) {
    __shared__ Shared shared;
    const LogitsRecord request = p.requests[blockIdx.x];
    await_inputs();
    rank_slice(p, shared, request);
    __threadfence();
    __syncthreads();
    // The count wraps to zero, ready for the next step.
    if (threadIdx.x == 0) {
        shared.is_last = atomicInc(p.arrivals + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
    }
    __syncthreads();
    if (shared.is_last) {
        __threadfence();
        merge_slices(p, shared, request);
    }
}

// Adds the logit biases. A request names each token once, so no two threads write the same logit.
extern "C" __global__ void __launch_bounds__(threads) select_bias(const BiasParameters p) {
    release_dependents();
    await_inputs();
    const u32 index = blockIdx.x * threads + threadIdx.x;
    if (index < p.count) {
        const BiasRecord bias = p.biases[index];
        p.logits.row(bias.request)[bias.token] += bias.amount;
    }
}
