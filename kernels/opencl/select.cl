// Ranks logits and sums their exponentials, a segment at a time. The host merges the segments.

// Logits that one work-item holds.
#define HELD 16
#define MOST_TOP_K 64

typedef struct {
    uint place;
    float amount;
} LogitBias;

// One work-item for each entry.
KERNEL add_bias(global const LogitBias *restrict entries, uint count, global float *restrict logits) {
    const uint index = get_global_id(0);
    if (index < count) logits[entries[index].place] += entries[index].amount;
}

// A better candidate has a larger key, and no key is zero. Both zeros of a float tie.
INLINE ulong key_of(float logit, uint token) {
    const uint bits = logit == 0.0f ? 0 : as_uint(logit);
    return upsample(bits >> 31 ? ~bits : bits | 0x80000000u, ~token);
}

INLINE uint count_above(local const ulong *keys, uint count, ulong key) {
    uint above = 0;
    for (uint i = 0; i < count; i++) above += keys[i] > key;
    return above;
}

// Groups: segments by logit rows. Each writes `top_k + 2` results: the keys of its best, with zeros if
// it has too few; its largest logit with the sum of exponentials under that; and the target's logit.
// Each work-item's best key is its leader, and the `top_k`th leader is the threshold: all of the
// segment's best reach it, and few other keys do, so only those finalists are sorted.
KERNEL rank(global const uint *restrict table, uint requests, global const float *restrict logits, uint stride,
            uint vocab, uint top_k, global ulong *restrict results) {
    local ulong leaders[GROUP];
    local ulong finalists[MOST_TOP_K * HELD];
    local ulong threshold;
    local float shared[GROUP];
    local float peak;
    local uint count;
    const uint item = get_local_id(0);
    const uint row = get_group_id(1);
    const uint first = get_group_id(0) * GROUP * HELD + item;
    logits += row * stride;
    results += (row * get_num_groups(0) + get_group_id(0)) * (top_k + 2);

    float held[HELD];
    float largest = -FLT_MAX;
    ulong leader = 0;
#pragma unroll
    for (uint i = 0; i < HELD; i++) {
        const uint token = first + i * GROUP;
        held[i] = token < vocab ? logits[token] : -INFINITY;
        leader = max(leader, token < vocab ? key_of(held[i], token) : 0);
        largest = fmax(largest, held[i]);
    }
    leaders[item] = leader;
    if (item == 0) {
        threshold = 1;
        count = 0;
    }
    SYNC();
    const uint above = count_above(leaders, GROUP, leader);
    if (above == 0) peak = largest;
    if (above + 1 == top_k && leader > 0) threshold = leader;
    SYNC();

    float sum = 0.0f;
#pragma unroll
    for (uint i = 0; i < HELD; i++) {
        const uint token = first + i * GROUP;
        const ulong key = key_of(held[i], token);
        if (top_k > 0 && token < vocab && key >= threshold) finalists[atomic_inc(&count)] = key;
        sum += exp(held[i] - peak);
    }
    sum = group_sum(sum, shared);
    for (uint i = item; i < max(count, top_k); i += GROUP) {
        const uint place = i < count ? count_above(finalists, count, finalists[i]) : i;
        if (place < top_k) results[place] = i < count ? finalists[i] : 0;
    }
    if (item == 0) {
        results[top_k] = upsample(as_uint(peak), as_uint(sum));
        results[top_k + 1] = as_uint(logits[request_at(table, requests, row).target]);
    }
}
