// A draw that may keep more tokens than select.cu ranks. crates/program/src/logits/wide.rs defines it,
// and explains depths and weights. All sums are of integers, so their order does not matter.
//
// After select.cu come `select_buckets` if there is a cut, `select_cut_count` for top-k,
// `select_cut_share` for top-p, and `select_draw`. Each reads the row once.
#include "select/select.cuh"

constexpr u32 weight_bits = 38;
// Shared memory has fast atomics for 32 bits only, so a weight is added in two parts. A tile's worth of
// either fits.
constexpr u32 low_bits = 20;
static_assert(u64{tile} << low_bits <= u64{1} << 32 && weight_bits <= 2 * low_bits - 1);

enum Cut : u32 { by_count, by_share };

// The intrinsics keep the compiler from fusing a product with a sum, which the host does not do.
struct Scale {
    float best, depths_per_logit, halvings_per_depth;

    DEVICE Scale(const WideRow& row, float temperature) : best(row.best) {
        const float range = fminf(fmaxf(best - row.worst, 1e-20f), __fmul_rn(27.0f, temperature));
        depths_per_logit = __fdiv_rn(float(depths - 2), range);
        halvings_per_depth = __fdiv_rn(1.442695041f, __fmul_rn(depths_per_logit, temperature));
    }

    DEVICE u32 depth(float logit) const {
        return u32(fminf(__fmul_rn(__fsub_rn(best, logit), depths_per_logit), float(depths)));
    }

    DEVICE u64 weight(u32 depth) const {
        const float halvings = __fmul_rn(float(depth), halvings_per_depth);
        const int whole = int(__fadd_rn(halvings, 0.5f));
        const float x = __fmul_rn(__fsub_rn(float(whole), halvings), 0.693147181f);
        const float terms[] = {1.0f / 24.0f, 1.0f / 6.0f, 0.5f, 1.0f, 1.0f};
        float rest = 1.0f / 120.0f;
#pragma unroll
        for (float term : terms) rest = __fadd_rn(__fmul_rn(rest, x), term);
        const u64 mantissa = u32(__fmul_rn(rest, float(1 << 23)));
        return depth < depths ? mantissa << (weight_bits - 23) >> whole : 0;
    }
};

DEVICE void load_depths(const Parameters& p, const SelectRecord& record, u32 tile_index,
                        const Steering& steering, const Scale& scale, u32 (&own)[thread_logits]) {
    float logits[thread_logits];
    load_logits(p, record, tile_index, logits);
    steering.apply(logits);
#pragma unroll
    for (u32 i = 0; i < thread_logits; ++i) own[i] = scale.depth(logits[i]);
}

// Spreads the runs that neighbouring threads sum over the banks of shared memory.
constexpr __host__ __device__ u32 skewed(u32 at) { return at + at / 16; }

// Turns `count` skewed values in shared memory into their running sums, between two barriers.
__device__ __noinline__ void accumulate(u64* values, u32 count) {
    __shared__ u64 warp_totals[warps];
    __syncthreads();
    const u32 each = (count + threads - 1) / threads;
    const u32 first = threadIdx.x * each, end = min(first + each, count);
    u64 own = 0;
#pragma unroll 4
    for (u32 at = first; at < end; ++at) own += values[skewed(at)];
    u64 through = own;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u64 earlier = __shfl_up_sync(all_lanes, through, distance);
        if (threadIdx.x % 32 >= distance) through += earlier;
    }
    if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = through;
    __syncthreads();
    u64 sum = through - own;
#pragma unroll
    for (u32 warp = 0; warp + 1 < warps; ++warp) sum += warp < threadIdx.x / 32 ? warp_totals[warp] : 0;
#pragma unroll 4
    for (u32 at = first; at < end; ++at) values[skewed(at)] = sum += values[skewed(at)];
    __syncthreads();
}

// The sum of the first `count` values, once they have been accumulated.
DEVICE u64 sum_of_first(const u64* sums, u32 count) { return count ? sums[skewed(count - 1)] : 0; }

// The item at which a rising `sum` of the first so many reaches `enough`, which is positive, and how much
// of that item's mass it takes. The item is `count` if they all fall short.
template <class Sum>
DEVICE Search reaching(u32 count, u64 enough, Sum sum) {
    u32 low = 0, high = count;
    u64 before = 0;
#pragma unroll 1
    while (low < high) {
        const u32 middle = (low + high) / 2;
        const u64 through = sum(middle + 1);
        if (through < enough) {
            low = middle + 1, before = through;
        } else {
            high = middle;
        }
    }
    return {low, enough - before};
}

// A block stages its biases at first, and keeps running sums later.
template <u32 Count>
union Workspace {
    float staging[tile];
    u64 sums[skewed(Count)];
};

// The whole block sums each bucket's `mass`.
template <class Mass>
DEVICE void accumulate_buckets(u64* sums, Mass mass) {
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < buckets / threads; ++i)
        sums[skewed(i * threads + threadIdx.x)] = mass(i * threads + threadIdx.x);
    accumulate(sums, buckets);
}

DEVICE Search bucket_reaching(const u64* sums, u64 enough) {
    return reaching(buckets, enough, [&](u32 count) { return sum_of_first(sums, count); });
}

// Finds the bucket of top-p's cut. Top-k has kept the buckets before `end`, and the mass `within` that.
DEVICE void begin_share_search(WideRow& row, const SelectRecord& record, u64* sums, u32 end,
                               u64 within) {
    accumulate_buckets(sums, [&](u32 bucket) { return __ldcg(row.histograms.masses + bucket); });
    const u64 enough = max(__umul64hi(sum_of_first(sums, end) + within, record.cut_share), u64{1});
    if (threadIdx.x == 0) row.searches[by_share] = bucket_reaching(sums, enough);
}

// Counts and weighs the tokens by the high bits of their depths, and finds the first cut's bucket.
extern "C" __global__ void __launch_bounds__(threads, 4)
    select_buckets(const __grid_constant__ Parameters p) {
    __shared__ Workspace<buckets> work;
    __shared__ u32 counts[buckets], lows[buckets], highs[buckets];
    release_dependents();
    const SelectRecord record = p.selection->records[blockIdx.y];
    if (!record.is_wide || !(record.cuts_by_count() || record.cuts_by_share()))
        return await_inputs();
    const Steering steering(p, record, blockIdx.x, work.staging);
    for (u32 at = threadIdx.x; at < buckets; at += threads) counts[at] = lows[at] = highs[at] = 0;
    __syncthreads();
    await_inputs();
    WideRow& row = p.wide_rows[blockIdx.y];
    const Scale scale(row, record.temperature);
    u32 own[thread_logits];
    load_depths(p, record, blockIdx.x, steering, scale, own);
    if (scale.best == -INFINITY) return;

#pragma unroll
    for (u32 depth : own) {
        if (depth >= depths) continue;
        const u32 bucket = depth >> bucket_bits;
        const u64 weight = scale.weight(depth);
        if (record.cuts_by_count()) atomicAdd(counts + bucket, 1);
        if (record.cuts_by_share()) {
            atomicAdd(lows + bucket, u32(weight) % (1 << low_bits));
            if (weight >> low_bits) atomicAdd(highs + bucket, u32(weight >> low_bits));
        }
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < buckets; at += threads) {
        const u64 mass = (u64{highs[at]} << low_bits) + lows[at];
        if (counts[at]) atomicAdd(row.histograms.counts + at, counts[at]);
        if (mass) atomicAdd(row.histograms.masses + at, mass);
    }
    if (!arrives_last(p)) return;

    if (record.cuts_by_count()) {
        accumulate_buckets(work.sums, [&](u32 at) { return __ldcg(row.histograms.counts + at); });
        const Search search = bucket_reaching(work.sums, record.cut_count);
        if (threadIdx.x == 0) row.searches[by_count] = search;
        // Otherwise too few tokens have a chance for top-k to drop any.
        if (search.bucket < buckets) return;
    }
    if (record.cuts_by_share()) begin_share_search(row, record, work.sums, buckets, 0);
}

// Counts the tokens of a cut's bucket by the low bits of their depths, and settles the cut.
template <Cut cut>
DEVICE void settle_cut(const Parameters& p) {
    __shared__ Workspace<buckets> work;
    __shared__ u32 counts[buckets];
    release_dependents();
    const SelectRecord record = p.selection->records[blockIdx.y];
    if (!record.is_wide) return await_inputs();
    const Steering steering(p, record, blockIdx.x, work.staging);
    for (u32 at = threadIdx.x; at < buckets; at += threads) counts[at] = 0;
    __syncthreads();
    await_inputs();
    WideRow& row = p.wide_rows[blockIdx.y];
    const Search coarse = row.searches[cut];
    const Scale scale(row, record.temperature);
    u32 own[thread_logits];
    load_depths(p, record, blockIdx.x, steering, scale, own);
    if (coarse.bucket == buckets) return;

#pragma unroll
    for (u32 depth : own) {
        if (depth >> bucket_bits == coarse.bucket) atomicAdd(counts + depth % buckets, 1);
    }
    __syncthreads();
    u32* fine = row.histograms.fine[cut];
    for (u32 at = threadIdx.x; at < buckets; at += threads) {
        if (counts[at]) atomicAdd(fine + at, counts[at]);
    }
    if (!arrives_last(p)) return;

    const u32 first_depth = coarse.bucket << bucket_bits;
    const auto weight = [&](u32 at) { return scale.weight(first_depth + at); };
    const auto token_mass = [&](u32 at) { return cut == by_count ? 1 : weight(at); };
    accumulate_buckets(work.sums, [&](u32 at) { return __ldcg(fine + at) * token_mass(at); });
    const Search found = bucket_reaching(work.sums, coarse.left);
    if (threadIdx.x == 0) {
        row.cut_depth = first_depth + found.bucket;
        row.ties = (found.left - 1) / token_mass(found.bucket) + 1;
    }
    if (cut == by_count && record.cuts_by_share()) {
        accumulate_buckets(work.sums, [&](u32 at) { return __ldcg(fine + at) * weight(at); });
        const u64 within = sum_of_first(work.sums, found.bucket) + found.left * weight(found.bucket);
        begin_share_search(row, record, work.sums, coarse.bucket, within);
    }
}

extern "C" __global__ void __launch_bounds__(threads, 4)
    select_cut_count(const __grid_constant__ Parameters p) {
    settle_cut<by_count>(p);
}

extern "C" __global__ void __launch_bounds__(threads, 4)
    select_cut_share(const __grid_constant__ Parameters p) {
    settle_cut<by_share>(p);
}

// A tile's mass leaves room above it for the count of its ties, so one sum serves both.
constexpr u32 mass_bits = 51;
static_assert((u64{tile} << weight_bits) < (u64{1} << mass_bits) && tile < 1 << (64 - mass_bits));

DEVICE TileMass unpack(u64 both) { return {both % (u64{1} << mass_bits), u32(both >> mass_bits)}; }

// Weighs what each tile keeps. The last block finds the drawn token's tile, and then weighs that again.
extern "C" __global__ void __launch_bounds__(threads, 3)
    select_draw(const __grid_constant__ Parameters p) {
    __shared__ Workspace<tile> work;
    release_dependents();
    const SelectRecord record = p.selection->records[blockIdx.y];
    if (!record.is_wide) return await_inputs();
    const WideRow& row = p.wide_rows[blockIdx.y];
    TileMass* tiles = p.tile_masses + blockIdx.y * gridDim.x;

    Search drawn = {blockIdx.x, 0};
    u32 ties_before = 0;
#pragma unroll 1
    for (u32 round = 0;; ++round) {
        const Steering steering(p, record, drawn.bucket, work.staging);
        await_inputs();
        const u32 cut_depth = row.cut_depth, ties = row.ties - min(ties_before, row.ties);
        const Scale scale(row, record.temperature);
        u32 own[thread_logits];
        load_depths(p, record, drawn.bucket, steering, scale, own);
        if (scale.best == -INFINITY) return;

        const auto weight = [&](u32 depth) {
            const u64 whole = scale.weight(depth);
            return whole >= record.least_weight ? whole : 0;
        };
        const u64 tie_weight = weight(cut_depth);
        const auto kept = [&](TileMass run) { return run.mass + min(run.ties, ties) * tie_weight; };
        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < thread_logits; ++i) {
            work.sums[skewed(i * threads + threadIdx.x)] =
                own[i] < cut_depth ? weight(own[i]) : u64{own[i] == cut_depth} << mass_bits;
        }
        accumulate(work.sums, tile);
        const auto first_tokens = [&](u32 count) { return unpack(sum_of_first(work.sums, count)); };
        if (round == 1) {
            if (threadIdx.x != 0) return;
            const auto sum = [&](u32 count) { return kept(first_tokens(count)); };
            const u32 token = drawn.bucket * tile + reaching(tile, drawn.left, sum).bucket;
            return report_drawn(p, record, 0, key_of(0.0f, token));
        }
        if (threadIdx.x == 0) tiles[blockIdx.x] = first_tokens(tile);
        if (!arrives_last(p)) return;

        // All the tiles' ties, and then all their masses. A vocabulary has at most `tile / 2` tiles.
        for (u32 at = threadIdx.x; at < gridDim.x; at += threads) {
            work.sums[skewed(at)] = __ldcg(&tiles[at].ties);
            work.sums[skewed(gridDim.x + at)] = __ldcg(&tiles[at].mass);
        }
        accumulate(work.sums, 2 * gridDim.x);
        const auto first_tiles = [&](u32 count) -> TileMass {
            const u64 mass = sum_of_first(work.sums, gridDim.x + count);
            return {mass - sum_of_first(work.sums, gridDim.x), u32(sum_of_first(work.sums, count))};
        };
        const auto sum = [&](u32 count) { return kept(first_tiles(count)); };
        drawn = reaching(gridDim.x, __umul64hi(sum(gridDim.x), record.share) + 1, sum);
        ties_before = first_tiles(drawn.bucket).ties;
        __syncthreads();
    }
}
