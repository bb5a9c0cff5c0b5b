// Ranks a segment of logits and sums their exponentials. The host merges the segments.
//
// Groups: segments by logit rows. Each writes `top_k + 2` results: the keys of its best, with zeros if
// it has too few; its sum of exponentials, with the largest logit that they are relative to; and the
// target's logit. Each work-item's best key is its leader, and the `top_k`th leader is the threshold:
// all of the segment's best reach it, and few other keys do, so only those finalists are sorted.
# include "lib/common.wgsl"
# include "lib/reduce.wgsl"
# include "lib/step.wgsl"

// Logits that one work-item holds.
const HELD = 16u;
const MOST_TOP_K = 64u;
const LOWEST = -3.4028234e38;

struct Arguments {
    first_group: GroupOffset,
    requests: u32,
    stride: u32,
    vocab: u32,
    top_k: u32,
}

// The low and the high word of a number that is larger for a better candidate, and is never zero.
alias Key = vec2u;

@group(0) @binding(0) var<storage> table: array<u32>;
@group(0) @binding(1) var<storage> logits: array<f32>;
@group(0) @binding(2) var<storage, read_write> results: array<Key>;

var<workgroup> leaders: array<Key, GROUP>;
var<workgroup> finalists: array<Key, MOST_TOP_K * HELD>;
var<workgroup> finalist_count: atomic<u32>;
var<workgroup> threshold: Key;
var<workgroup> peak: f32;

fn is_better(a: Key, b: Key) -> bool {
    return select(a.y > b.y, a.x > b.x, a.y == b.y);
}

fn run(group: vec3u, item: u32) {
    let top_k = args.top_k;
    let row = group.y * args.stride;
    let first = group.x * GROUP * HELD + item;
    let segments = (args.vocab + GROUP * HELD - 1u) / (GROUP * HELD);
    let first_result = (group.y * segments + group.x) * (top_k + 2u);

    var leader = Key();
    var largest = LOWEST;
    // A logit that is NaN or plus infinity must make the sum NaN, whatever `exp` makes of it.
    var faults = 0u;
# for held in range(16)
    let token{{ held }} = first + {{ held }}u * GROUP;
    let logit{{ held }} = logits[row + min(token{{ held }}, args.vocab - 1u)];
    let key{{ held }} = Key(~token{{ held }}, ordered(logit{{ held }}));
    if token{{ held }} < args.vocab {
        leader = select(leader, key{{ held }}, is_better(key{{ held }}, leader));
        largest = max(largest, logit{{ held }});
        faults |= u32(is_nan(logit{{ held }}) || bitcast<u32>(logit{{ held }}) == 0x7f800000u);
    }
# endfor
    leaders[item] = leader;
    if item == 0u {
        threshold = Key();
        atomicStore(&finalist_count, 0u);
    }
    workgroupBarrier();
    var better_leaders = 0u;
    for (var other = 0u; other < GROUP; other++) {
        better_leaders += u32(is_better(leaders[other], leader));
    }
    if better_leaders == 0u {
        peak = largest;
    }
    if better_leaders + 1u == top_k && first < args.vocab {
        threshold = leader;
    }
    workgroupBarrier();

    var own_sum = 0.0;
# for held in range(16)
    if token{{ held }} < args.vocab {
        if top_k > 0u && !is_better(threshold, key{{ held }}) {
            finalists[atomicAdd(&finalist_count, 1u)] = key{{ held }};
        }
        own_sum += select(exp(logit{{ held }} - peak), 0.0, bitcast<u32>(logit{{ held }}) == 0xff800000u);
    }
# endfor
    let sum = bitcast<u32>(group_sum(own_sum, item));
    faults = group_max(faults, item);
    let count = atomicLoad(&finalist_count);
    for (var index = item; index < max(count, top_k); index += GROUP) {
        var key = Key();
        var place = index;
        if index < count {
            key = finalists[index];
            place = 0u;
            for (var other = 0u; other < count; other++) {
                place += u32(is_better(finalists[other], key));
            }
        }
        if place < top_k {
            results[first_result + place] = key;
        }
    }
    if item == 0u {
        results[first_result + top_k] = Key(select(sum, 0x7fc00000u, faults > 0u), bitcast<u32>(peak));
        let target_logit = logits[row + request_at(args.requests, group.y).target_token];
        results[first_result + top_k + 1u] = Key(bitcast<u32>(target_logit), 0u);
    }
}
