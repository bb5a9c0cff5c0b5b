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

// The sum of the values of the threads before this one, and of all.
struct Prefix {
    u64 before, total;
};

DEVICE Prefix block_prefix(u64 own) {
    __shared__ u64 warp_totals[warps];
    u64 through = own;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u64 earlier = __shfl_up_sync(all_lanes, through, distance);
        if (threadIdx.x % 32 >= distance) through += earlier;
    }
    __syncthreads();
    if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = through;
    __syncthreads();
    Prefix prefix = {through - own, 0};
#pragma unroll
    for (u32 warp = 0; warp < warps; ++warp) {
        if (warp < threadIdx.x / 32) prefix.before += warp_totals[warp];
        prefix.total += warp_totals[warp];
    }
    return prefix;
}

// The running sum of `Count` items' masses, of which each thread holds a run. The whole block makes
// each call.
template <u32 Count>
struct RunningSum {
    static constexpr u32 each = Count / threads;
    u64 masses[each];
    Prefix prefix;

    template <class Mass>
    DEVICE explicit RunningSum(Mass mass) {
        u64 own = 0;
#pragma unroll
        for (u32 i = 0; i < each; ++i) own += masses[i] = mass(threadIdx.x * each + i);
        prefix = block_prefix(own);
    }

    // The item at which it reaches `enough`, and how much of that item's mass it takes. `Count` if it
    // never does, or if `enough` is zero.
    DEVICE Search reaching(u64 enough) const {
        __shared__ Search found;
        __syncthreads();
        if (threadIdx.x == 0 && (enough == 0 || enough > prefix.total)) found = {Count, 0};
        u64 before = prefix.before;
#pragma unroll
        for (u32 i = 0; i < each; ++i) {
            if (before < enough && enough <= before + masses[i])
                found = {threadIdx.x * each + i, enough - before};
            before += masses[i];
        }
        __syncthreads();
        return found;
    }
};

DEVICE RunningSum<buckets> bucket_masses(const WideRow& row, u32 end = buckets) {
    return RunningSum<buckets>(
        [&](u32 bucket) { return bucket < end ? __ldcg(row.histograms.masses + bucket) : 0; });
}

// Finds the bucket of top-p's cut, given the mass that top-k has kept.
DEVICE void begin_share_search(WideRow& row, const SelectRecord& record,
                               const RunningSum<buckets>& masses, u64 kept) {
    const Search search = masses.reaching(max(__umul64hi(kept, record.cut_share), u64{1}));
    if (threadIdx.x == 0) row.searches[by_share] = search;
}

// Counts and weighs the tokens by the high bits of their depths, and finds the first cut's bucket.
extern "C" __global__ void __launch_bounds__(threads, 4)
    select_buckets(const __grid_constant__ Parameters p) {
    __shared__ float staging[tile];
    __shared__ u32 counts[buckets], lows[buckets], highs[buckets];
    release_dependents();
    const SelectRecord record = p.selection->records[blockIdx.y];
    if (!record.is_wide || !(record.cuts_by_count() || record.cuts_by_share()))
        return await_inputs();
    const Steering steering(p, record, blockIdx.x, staging);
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
        const RunningSum<buckets> counted(
            [&](u32 bucket) { return __ldcg(row.histograms.counts + bucket); });
        const Search search = counted.reaching(record.cut_count);
        if (threadIdx.x == 0) row.searches[by_count] = search;
        // Otherwise too few tokens have a chance for top-k to drop any.
        if (search.bucket < buckets) return;
    }
    if (record.cuts_by_share()) {
        const RunningSum<buckets> masses = bucket_masses(row);
        begin_share_search(row, record, masses, masses.prefix.total);
    }
}

// Counts the tokens of a cut's bucket by the low bits of their depths, and settles the cut.
template <Cut cut>
DEVICE void settle_cut(const Parameters& p) {
    __shared__ float staging[tile];
    __shared__ u32 counts[buckets];
    release_dependents();
    const SelectRecord record = p.selection->records[blockIdx.y];
    if (!record.is_wide) return await_inputs();
    const Steering steering(p, record, blockIdx.x, staging);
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
    const Search found =
        RunningSum<buckets>([&](u32 at) { return __ldcg(fine + at) * token_mass(at); })
            .reaching(coarse.left);
    if (threadIdx.x == 0) {
        row.cut_depth = first_depth + found.bucket;
        row.ties = (found.left - 1) / token_mass(found.bucket) + 1;
    }
    if (cut == by_count && record.cuts_by_share()) {
        const RunningSum<buckets> within([&](u32 at) {
            const u64 kept = at < found.bucket ? __ldcg(fine + at) : 0;
            return (at == found.bucket ? found.left : kept) * weight(at);
        });
        const u64 kept = bucket_masses(row, coarse.bucket).prefix.total + within.prefix.total;
        begin_share_search(row, record, bucket_masses(row), kept);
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

// Spreads the runs that neighbouring threads read over the banks of shared memory.
DEVICE u32 skewed(u32 at) { return at + at / 32; }

// Weighs what each tile keeps. The last block finds the drawn token's tile, and then reads that again.
extern "C" __global__ void __launch_bounds__(threads, 3)
    select_draw(const __grid_constant__ Parameters p) {
    __shared__ float staging[tile];
    __shared__ u32 tile_depths[tile + tile / 32];
    release_dependents();
    const SelectRecord record = p.selection->records[blockIdx.y];
    if (!record.is_wide) return await_inputs();
    const Steering steering(p, record, blockIdx.x, staging);
    await_inputs();
    const WideRow& row = p.wide_rows[blockIdx.y];
    const u32 cut_depth = row.cut_depth, ties = row.ties;
    const Scale scale(row, record.temperature);
    u32 own[thread_logits];
    load_depths(p, record, blockIdx.x, steering, scale, own);
    if (scale.best == -INFINITY) return;

    const auto weight = [&](u32 depth) {
        const u64 whole = scale.weight(depth);
        return whole >= record.least_weight ? whole : 0;
    };
    // A tile's mass leaves room above it for the count of its ties, so one sum serves both.
    constexpr u32 mass_bits = 51;
    static_assert((u64{tile} << weight_bits) < (u64{1} << mass_bits) && tile < 1 << (64 - mass_bits));
    u64 both = 0;
#pragma unroll
    for (u32 depth : own)
        both += depth < cut_depth ? weight(depth) : u64{depth == cut_depth} << mass_bits;
    both = block_prefix(both).total;
    TileMass* tiles = p.tile_masses + blockIdx.y * gridDim.x;
    if (threadIdx.x == 0) tiles[blockIdx.x] = {both % (u64{1} << mass_bits), u32(both >> mass_bits)};
    if (!arrives_last(p)) return;

    // A vocabulary has at most as many tiles as there are buckets.
    const auto ties_in = [&](u32 at) { return at < gridDim.x ? __ldcg(&tiles[at].ties) : 0; };
    const Search last_tie = RunningSum<buckets>(ties_in).reaching(ties);
    const auto kept_ties = [&](u32 at) -> u64 {
        if (ties == 0 || at > last_tie.bucket) return 0;
        return at == last_tie.bucket ? last_tie.left : ties_in(at);
    };
    const u64 tie_weight = weight(cut_depth);
    const RunningSum<buckets> masses([&](u32 at) -> u64 {
        return at < gridDim.x ? __ldcg(&tiles[at].mass) + kept_ties(at) * tie_weight : 0;
    });
    const Search drawn = masses.reaching(__umul64hi(masses.prefix.total, record.share) + 1);

    load_depths(p, record, drawn.bucket, Steering(p, record, drawn.bucket, staging), scale, own);
#pragma unroll
    for (u32 i = 0; i < thread_logits; ++i) tile_depths[skewed(i * threads + threadIdx.x)] = own[i];
    __syncthreads();
    u32 ties_end = 0;
    if (const u64 kept = kept_ties(drawn.bucket)) {
        const RunningSum<tile> tied([&](u32 at) { return tile_depths[skewed(at)] == cut_depth; });
        ties_end = tied.reaching(kept).bucket + 1;
    }
    const RunningSum<tile> weights([&](u32 at) {
        const u32 depth = tile_depths[skewed(at)];
        return depth < cut_depth + (at < ties_end) ? weight(depth) : 0;
    });
    const u32 token = drawn.bucket * tile + weights.reaching(drawn.left).bucket;
    if (threadIdx.x == 0) report_drawn(p, record, 0, key_of(0.0f, token));
}
