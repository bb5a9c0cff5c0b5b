// Ranks logits and sums their exponentials, a segment at a time. The host merges the segments.

// Logits that one work-item holds.
#define HELD 16
#define MOST_TOP 64

typedef struct {
    uint place;
    float amount;
} Adjustment;

// One work-item for each adjustment.
KERNEL adjust(global const Adjustment *restrict adjustments, uint count, global float *restrict logits) {
    const uint index = get_global_id(0);
    if (index < count) logits[adjustments[index].place] += adjustments[index].amount;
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

// Groups: segments by picks. Each writes `top + 2` results: the keys of its best, with zeros if it
// has too few; its largest logit with the sum of exponentials under that; and the target's logit.
// The best all reach the `top`th of the work-items' own best, and few others do.
KERNEL rank(global const uint *restrict table, uint picks, global const float *restrict logits, uint stride,
            uint vocab, uint top, global ulong *restrict results) {
    local ulong leaders[GROUP], finalists[MOST_TOP * HELD], bar;
    local float shared[GROUP], peak;
    local uint count;
    const uint item = get_local_id(0), pick = get_group_id(1);
    const uint first = get_group_id(0) * GROUP * HELD + item;
    logits += pick * stride;
    results += (pick * get_num_groups(0) + get_group_id(0)) * (top + 2);

    float held[HELD], largest = -FLT_MAX;
    ulong leader = 0;
#pragma unroll
    for (uint i = 0; i < HELD; i++) {
        const uint token = first + i * GROUP;
        held[i] = token < vocab ? logits[token] : -INFINITY;
        leader = max(leader, token < vocab ? key_of(held[i], token) : 0);
        largest = fmax(largest, held[i]);
    }
    leaders[item] = leader;
    if (item == 0) bar = 1, count = 0;
    SYNC();
    const uint above = count_above(leaders, GROUP, leader);
    if (above == 0) peak = largest;
    if (above + 1 == top && leader > 0) bar = leader;
    SYNC();

    float sum = 0.0f;
#pragma unroll
    for (uint i = 0; i < HELD; i++) {
        const uint token = first + i * GROUP;
        const ulong key = key_of(held[i], token);
        if (top > 0 && token < vocab && key >= bar) finalists[atomic_inc(&count)] = key;
        sum += exp(held[i] - peak);
    }
    sum = group_sum(sum, shared);
    for (uint i = item; i < max(count, top); i += GROUP) {
        const uint place = i < count ? count_above(finalists, count, finalists[i]) : i;
        if (place < top) results[place] = i < count ? finalists[i] : 0;
    }
    if (item == 0) {
        results[top] = upsample(as_uint(peak), as_uint(sum));
        results[top + 1] = as_uint(logits[pick_at(table, picks, pick).target]);
    }
}
