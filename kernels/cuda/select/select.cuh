// What the kernels that answer logits requests share. crates/program/src/logits defines the answers,
// and crates/cuda/src/select/records.rs declares the same records.
//
// In each kernel, x of the grid is the tiles of a row and y is the records. No block waits for another:
// the last of a row to arrive finishes its work.
//
// A step's weights push these kernels' code out of every cache, and they run it only once. So its length
// costs more than its arithmetic, and they go round a loop where they could have repeated themselves.
#pragma once

#include "common.cuh"

constexpr u32 threads = 256;
constexpr u32 warps = threads / 32;
constexpr u32 thread_logits = 16;
constexpr u32 tile = threads * thread_logits;
constexpr u32 no_target = 0xffffffffu;
constexpr float largest_float = 3.402823466e38f;

// One request that asks for more than its whole row. Lists are given by their first word in the
// selection, and zero stands for none.
struct alignas(16) SelectRecord {
    u32 row;
    // Where its results begin.
    u32 results;
    u32 top_k;
    u32 target;
    // How many of the best steered tokens its draw needs: none without a draw, and one for a wide draw.
    u32 ranked;
    u32 wants_logprobs;
    u32 is_wide;
    float penalty;
    // Two sets with a bit for each token, and a list of `BiasRecord`s.
    u32 repeated;
    u32 allowed;
    u32 biases;
    u32 bias_count;
    // The rest is for a wide draw.
    float temperature;
    u32 cut_count;
    u64 cut_share;
    u64 least_weight;
    u64 share;

    DEVICE bool cuts_by_count() const { return cut_count != 0; }
    DEVICE bool cuts_by_share() const { return cut_share != ~u64{0}; }
};

struct alignas(8) BiasRecord {
    u32 token;
    float amount;
};

// The records of some of a step's requests. Their lists follow. No kernel that runs beside these writes
// it, so it may be read before `await_inputs`.
struct Selection {
    u32 words;
    u32 count;
    SelectRecord records[1];

    template <class T>
    DEVICE const T* list(u32 word) const {
        return reinterpret_cast<const T*>(reinterpret_cast<const u32*>(this) + word);
    }
};

constexpr u32 bucket_bits = 11;
constexpr u32 buckets = 1 << bucket_bits;
constexpr u32 depths = buckets * buckets;

// Tokens by the high bits of their depths, and by the low bits within the bucket of each cut.
struct alignas(16) Histograms {
    u64 masses[buckets];
    u32 counts[buckets];
    u32 fine[2][buckets];
};

// The bucket in which a cut lies, and the count or the mass that it still has to reach there.
struct Search {
    u32 bucket;
    u64 left;
};

// What one kernel of a wide draw leaves for the next.
struct WideRow {
    Histograms histograms;
    Search searches[2];
    // The largest and the smallest finite steered logit.
    float best, worst;
    // Tokens above this depth are kept, and the first `ties` at it.
    u32 cut_depth, ties;
};

static_assert(sizeof(WideRow) == 20 * buckets + 48 && sizeof(SelectRecord) == 80);

// What one warp has seen of a row.
struct alignas(16) WarpSummary {
    // Infinite if a logit is NaN.
    float largest;
    // Of exponentials relative to that.
    float sum;
    float worst_steered;
};

struct alignas(16) TileMass {
    // Of the tokens above the cut.
    u64 mass;
    u32 ties;
};

struct Parameters {
    View logits;
    const Selection* selection;
    // The host may be polling these, so each is written once and is never zero. A record has:
    //   the largest logit, the sum of exponentials and the target's logit
    //   `top_k` keys
    //   `ranked` keys of steered logits; for a wide draw, that of the drawn token
    //   the unsteered logits of those, if logprobs are wanted
    volatile u64* results;
    // The rest is by record.
    u64* tile_best;
    WarpSummary* summaries;
    TileMass* tile_masses;
    WideRow* wide_rows;
    u32* arrivals;
    u64 vocab;
};

constexpr u32 summary_results = 3;
constexpr u64 no_candidate = 1;

DEVICE u64 result_of(float value) { return u64{__float_as_uint(value)} << 32 | 1; }

// A sort key: the larger logit wins, and then the lower token. Zero stands for no candidate.
DEVICE u64 key_of(float logit, u32 token) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    return u64{bits >> 31 ? ~bits : bits | 0x80000000u} << 32 | ~token;
}

// Reports the draw's candidate at `place`.
DEVICE void report_drawn(const Parameters& p, const SelectRecord& record, u32 place, u64 key) {
    volatile u64* result = p.results + record.results + summary_results + record.top_k + place;
    *result = max(key, no_candidate);
    if (record.wants_logprobs) {
        result[record.ranked] = result_of(key ? p.logits.row(record.row)[~u32(key)] : 0.0f);
    }
}

// A thread's logit `i` of a tile. Neighbouring tokens go to different threads, which spreads the few
// that a mask may allow.
DEVICE u32 token_of(u32 tile_index, u32 i) { return tile_index * tile + i * threads + threadIdx.x; }

// Tokens past the vocabulary get minus infinity.
DEVICE void load_logits(const Parameters& p, const SelectRecord& record, u32 tile_index,
                        float (&logits)[thread_logits]) {
    const float* row = p.logits.row(record.row) + token_of(tile_index, 0);
    const int left = int(p.vocab) - int(token_of(tile_index, 0));
#pragma unroll
    for (u32 i = 0; i < thread_logits; ++i)
        logits[i] = int(i * threads) < left ? row[i * threads] : -INFINITY;
}

// What steers one thread's logits of a tile. Each kernel applies it anew, so the logits stay the model's.
struct Steering {
    // A bit for each logit.
    u32 repeated, allowed;
    float penalty;
    float biases[thread_logits];

    // The whole block takes part. `staging` has room for a tile; it may be in use again after a barrier.
    DEVICE Steering(const Parameters& p, const SelectRecord& record, u32 tile_index, float* staging)
        : repeated(record.repeated ? own_bits(p, record.repeated, tile_index) : 0),
          allowed(record.allowed ? own_bits(p, record.allowed, tile_index) : ~0u),
          penalty(record.penalty),
          biases{} {
        const u32 count = record.bias_count, first = tile_index * tile;
        if (count == 0) return;
#pragma unroll
        for (u32 i = 0; i < thread_logits; ++i) staging[i * threads + threadIdx.x] = 0.0f;
        // The list is sorted, so evenly spaced samples show which part of it can lie in this tile.
        const BiasRecord* list = p.selection->list<BiasRecord>(record.biases);
        const u32 spacing = (count + threads - 1) / threads;
        const u32 sample = threadIdx.x * spacing < count ? list[threadIdx.x * spacing].token : ~0u;
        const u32 begin = max(__syncthreads_count(sample < first) - 1, 0) * spacing;
        const u32 end = min(__syncthreads_count(sample < first + tile) * spacing, count);
        for (u32 at = begin + threadIdx.x; at < end; at += threads) {
            const BiasRecord bias = list[at];
            if (bias.token - first < tile) staging[bias.token - first] = bias.amount;
        }
        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < thread_logits; ++i) biases[i] = staging[i * threads + threadIdx.x];
    }

    // The results are finite, or minus infinity for a token that has no chance.
    DEVICE void apply(float (&logits)[thread_logits]) const {
        if (repeated) {
#pragma unroll
            for (u32 i = 0; i < thread_logits; ++i) {
                const float logit = logits[i];
                const float scaled =
                    logit > 0.0f ? __fdiv_rn(logit, penalty) : __fmul_rn(logit, penalty);
                if ((repeated >> i & 1) && isfinite(logit))
                    logits[i] = fminf(fmaxf(scaled, -largest_float), largest_float);
            }
        }
#pragma unroll
        for (u32 i = 0; i < thread_logits; ++i) {
            const float logit = __fadd_rn(logits[i], biases[i]);
            const bool has_chance = (allowed >> i & 1) && logit > -INFINITY;
            logits[i] = has_chance ? fminf(logit, largest_float) : -INFINITY;
        }
    }

private:
    static DEVICE u32 own_bits(const Parameters& p, u32 set, u32 tile_index) {
        const u32* words = p.selection->list<u32>(set);
        u32 bits = 0;
#pragma unroll
        for (u32 i = 0; i < thread_logits; ++i) {
            const u32 token = token_of(tile_index, i);
            bits |= (token < u32(p.vocab) ? words[token / 32] >> token % 32 & 1 : 0) << i;
        }
        return bits;
    }
};

// Whether this block is the last of its row to get here. If so, it sees what the others have written,
// through loads that pass its L1 cache.
DEVICE bool arrives_last(const Parameters& p) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        // The count wraps to zero, ready for the next kernel.
        u32 earlier;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(earlier)
                     : "l"(p.arrivals + blockIdx.y), "r"(gridDim.x - 1)
                     : "memory");
        is_last = earlier == gridDim.x - 1;
    }
    return __syncthreads_or(is_last);
}
