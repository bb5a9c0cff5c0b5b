// Ranks each row of logits, as they are and as a draw steers them, and sums their exponentials. Each
// block ranks a tile, and the last to finish merges the tiles.
#include "select/select.cuh"

constexpr u32 max_top_k = 64;
// In the merge, a thread also carries one of the best keys from the rounds before.
constexpr u32 thread_keys = thread_logits + 1;
// Neighbouring threads that count together.
constexpr u32 group = 4;
static_assert(group * max_top_k == threads);

struct Shared {
    u64 group_best[max_top_k];
    union {
        u64 survivors[threads * thread_keys];
        float biases[tile];
    };
    u64 ranked[max_top_k];
    u64 threshold;
    u32 survivor_count;
    float warp_values[warps];
};

// A record has two rankings.
enum Ranking : u32 { unsteered, steered };

// The tiles' best keys lie place after place. An odd stride spreads one tile's over the merge's groups.
DEVICE u32 place_stride() { return gridDim.x | 1; }

DEVICE u64* tile_best(const Parameters& p, Ranking ranking) {
    return p.tile_best + u64{2 * blockIdx.y + ranking} * max_top_k * place_stride();
}

// Counts among `count` keys, of which each of a group's lanes looks at a quarter.
DEVICE u32 count_above(const u64* keys, u32 count, u64 key) {
    u32 above = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x % group; i < count; i += group) above += keys[i] > key;
    above += __shfl_xor_sync(all_lanes, above, 1);
    return above + __shfl_xor_sync(all_lanes, above, 2);
}

// Gives the block's best `top_k` keys to its first threads, in order, and zero to the others.
DEVICE u64 rank(Shared& shared, const u64 (&keys)[thread_keys], u32 top_k) {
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
    u32 own = 0;
#pragma unroll
    for (u64 key : keys) own += key >= threshold;
    if (own > 0) {
        u32 at = atomicAdd(&shared.survivor_count, own);
#pragma unroll
        for (u64 key : keys) {
            if (key >= threshold) shared.survivors[at++] = key;
        }
    }
    __syncthreads();
    const u32 count = shared.survivor_count;
    for (u32 first = 0; first < count; first += threads / group) {
        const u64 key = shared.survivors[min(first + threadIdx.x / group, count - 1)];
        const u32 place = count_above(shared.survivors, count, key);
        if (place < top_k) shared.ranked[place] = key;
    }
    __syncthreads();
    return threadIdx.x < top_k ? shared.ranked[threadIdx.x] : 0;
}

DEVICE void tile_keys(const Parameters& p, Ranking ranking, const float (&logits)[thread_logits],
                      u64 (&keys)[thread_keys]) {
#pragma unroll
    for (u32 i = 0; i < thread_logits; ++i) {
        const u32 token = token_of(blockIdx.x, i);
        const bool counts = ranking == steered ? logits[i] > -INFINITY : token < u32(p.vocab);
        keys[i] = counts ? key_of(logits[i], token) : 0;
    }
}

// The first threads have the tile's best keys.
DEVICE void store_tile_best(const Parameters& p, Ranking ranking, u32 top_k, u64 key) {
    if (threadIdx.x >= top_k) return;
    u64* place = tile_best(p, ranking) + threadIdx.x * place_stride();
    place[blockIdx.x] = key;
    if (blockIdx.x == 0 && place_stride() > gridDim.x) place[gridDim.x] = 0;
}

// A tile's worth of all the tiles' `count` best keys, from `first` on.
DEVICE void merged_keys(const Parameters& p, Ranking ranking, u32 first, u32 count,
                        u64 (&keys)[thread_keys]) {
    // The tiles' very best come first, and go to different groups.
    const u32 own = first + threadIdx.x % group * max_top_k + threadIdx.x / group;
    const u64* from = tile_best(p, ranking) + own;
#pragma unroll
    for (u32 i = 0; i < thread_logits; ++i)
        keys[i] = own + i * threads < count ? __ldcg(from + i * threads) : 0;
}

// The exponent is relative to this where all logits are minus infinity, so that it is never NaN.
DEVICE float finite_base(float largest) { return fmaxf(largest, -largest_float); }

DEVICE void summarise(WarpSummary& summary, const float (&logits)[thread_logits], bool sums) {
    float largest = -INFINITY;
#pragma unroll
    for (float logit : logits) largest = fmaxf(largest, isnan(logit) ? INFINITY : logit);
    summary.largest = warp_max(largest);
    if (sums) {
        float sum = 0.0f;
#pragma unroll
        for (float logit : logits) sum += __expf(logit - finite_base(summary.largest));
        summary.sum = warp_sum(sum);
    }
}

DEVICE float worst_of(const float (&logits)[thread_logits]) {
    float worst = INFINITY;
#pragma unroll
    for (float logit : logits) worst = fminf(worst, logit > -INFINITY ? logit : INFINITY);
    return -warp_max(-worst);
}

// Combines `value` of each of the row's summaries, in a fixed order.
template <class Value, class Combine>
DEVICE float reduce_summaries(const Parameters& p, Shared& shared, float empty, Value value,
                              Combine combine) {
    const u32 count = gridDim.x * warps;
    const auto* summaries = reinterpret_cast<const float4*>(p.summaries + blockIdx.y * count);
    float total = empty;
#pragma unroll 2
    for (u32 at = threadIdx.x; at < count; at += threads) {
        const float4 summary = __ldcg(summaries + at);
        total = combine(total, value(WarpSummary{summary.x, summary.y, summary.z}));
    }
#pragma unroll
    for (u32 distance = 16; distance > 0; distance /= 2)
        total = combine(total, __shfl_xor_sync(all_lanes, total, distance));
    __syncthreads();
    if (threadIdx.x % 32 == 0) shared.warp_values[threadIdx.x / 32] = total;
    __syncthreads();
    total = empty;
#pragma unroll
    for (float own : shared.warp_values) total = combine(total, own);
    return total;
}

DEVICE void report_summary(const Parameters& p, Shared& shared, const SelectRecord& record) {
    const float largest = reduce_summaries(
        p, shared, -INFINITY, [](WarpSummary own) { return own.largest; },
        [](float a, float b) { return fmaxf(a, b); });
    float sum = 0.0f;
    if (record.wants_logprobs) {
        sum = reduce_summaries(
            p, shared, 0.0f,
            [=](WarpSummary own) { return own.sum * __expf(own.largest - finite_base(largest)); },
            [](float a, float b) { return a + b; });
    }
    if (threadIdx.x < summary_results) {
        const float target =
            record.target == no_target ? 0.0f : p.logits.row(record.row)[record.target];
        const float value = threadIdx.x == 0 ? largest : threadIdx.x == 1 ? sum : target;
        p.results[record.results + threadIdx.x] = result_of(value);
    }
}

// Leaves a wide draw to wide.cu. The first thread has the key of the best steered logit.
DEVICE void begin_wide_draw(const Parameters& p, Shared& shared, const SelectRecord& record,
                            u64 key) {
    const float worst = reduce_summaries(
        p, shared, INFINITY, [](WarpSummary own) { return own.worst_steered; },
        [](float a, float b) { return fminf(a, b); });
    if (threadIdx.x != 0) return;
    const u32 ordered = key >> 32;
    WideRow& row = p.wide_rows[blockIdx.y];
    row.best = key ? __uint_as_float(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered) : -INFINITY;
    row.worst = worst;
    row.cut_depth = depths;
    row.ties = 0;
    row.searches[0].bucket = row.searches[1].bucket = buckets;
    if (!key) report_drawn(p, record, 0, 0);
}

// The first threads have the row's best keys.
DEVICE void report_ranking(const Parameters& p, Shared& shared, const SelectRecord& record,
                           Ranking ranking, u64 key) {
    if (ranking == unsteered) {
        if (threadIdx.x < record.top_k)
            p.results[record.results + summary_results + threadIdx.x] = max(key, no_candidate);
    } else if (record.is_wide) {
        begin_wide_draw(p, shared, record, key);
    } else if (threadIdx.x < record.ranked) {
        report_drawn(p, record, threadIdx.x, key);
    }
}

DEVICE void clear_histograms(const Parameters& p) {
    auto* pieces = reinterpret_cast<uint4*>(&p.wide_rows[blockIdx.y].histograms);
    constexpr u32 count = sizeof(Histograms) / sizeof(uint4);
    for (u32 at = blockIdx.x * threads + threadIdx.x; at < count; at += gridDim.x * threads)
        pieces[at] = {};
}

// A graph launches it for each of the step's rows of logits, of which the selection may list fewer.
// Only sm_90a has the shared memory for more than two blocks.
extern "C" __global__ void __launch_bounds__(threads, HAS_CORESIDENT_DECODE ? 4 : 2)
    select_rank(const __grid_constant__ Parameters p) {
    __shared__ Shared shared;
    release_dependents();
    if (blockIdx.y >= p.selection->count) return await_inputs();
    const SelectRecord record = p.selection->records[blockIdx.y];
    const Steering steering(p, record, blockIdx.x, shared.biases);
    prefetch_l2(p.arrivals + blockIdx.y);
    await_inputs();

    float logits[thread_logits];
    load_logits(p, record, blockIdx.x, logits);
    WarpSummary summary = {};
    summarise(summary, logits, record.wants_logprobs);
    steering.apply(logits);
    if (record.is_wide) {
        summary.worst_steered = worst_of(logits);
        clear_histograms(p);
    }
    if (threadIdx.x % 32 == 0)
        p.summaries[(blockIdx.y * gridDim.x + blockIdx.x) * warps + threadIdx.x / 32] = summary;

    // The block ranks its tile in each way, and then the last block all the tiles' best.
#pragma unroll 1
    for (u32 round = 0; round < 4; ++round) {
        const bool merges = round >= 2;
        const Ranking ranking = round % 2 ? unsteered : steered;
        const u32 top_k = ranking == steered ? record.ranked : record.top_k;
        if (round == 2 && !arrives_last(p)) return;
        if (top_k == 0) continue;
        if (round == 1) load_logits(p, record, blockIdx.x, logits);

        const u32 count = merges ? place_stride() * top_k : tile;
        u64 keys[thread_keys], key = 0;
#pragma unroll 1
        for (u32 first = 0; first < count; first += tile) {
            if (merges) {
                merged_keys(p, ranking, first, count, keys);
            } else {
                tile_keys(p, ranking, logits, keys);
            }
            keys[thread_logits] = key;
            key = rank(shared, keys, top_k);
        }
        if (merges) {
            report_ranking(p, shared, record, ranking, key);
        } else {
            store_tile_best(p, ranking, top_k, key);
        }
    }
    report_summary(p, shared, record);
}
