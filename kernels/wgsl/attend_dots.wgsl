// Attention by dot products, for 8 queries.
//
// Each page takes three phases, in which the work-items have different jobs: a slice of one position's
// key, some of one query's scores, and one quad of some positions' values.
# include "lib/common.wgsl"
# include "lib/numbers.wgsl"
# include "lib/step.wgsl"
# include "lib/heads.wgsl"
# include "lib/attend.wgsl"
# set slices = group // 64
# set teams = [group // quads, 16] | min
# set own_scores = 512 // group

const SLICES = GROUP / PAGE;
const TEAMS = {{ teams }}u;

var<workgroup> tile: array<array<vec4f, QUERIES>, QUADS>;
// Each slice's part of each score, by query and position. A row's spare word spreads it over the banks.
var<workgroup> scores: array<array<array<f32, PAGE + 1u>, QUERIES>, SLICES>;
// By position and query.
var<workgroup> weights: array<f32, PAGE * QUERIES>;
var<workgroup> own_values: array<f32, GROUP>;
var<workgroup> rescales: array<f32, QUERIES>;
var<workgroup> team_sums: array<vec4f, GROUP>;

fn score_keys(block: u32, filled: u32, item: u32) {
    let position = item % PAGE;
    let slice = item / PAGE;
    var parts: array<f32, QUERIES>;
    // Each turn has eight reads under way together.
    for (var first = slice; first < QUADS && position < filled; first += 8u * SLICES) {
# for turn in range([8, (quads + slices - 1) // slices] | min)
        let quad{{ turn }} = min(first + {{ turn }}u * SLICES, QUADS - 1u);
        var key{{ turn }} = load_from_keys(block, position, quad{{ turn }});
#   if quads % (8 * slices)
        key{{ turn }} = select(vec4f(), key{{ turn }}, first + {{ turn }}u * SLICES < QUADS);
#   endif
# endfor
# for turn in range([8, (quads + slices - 1) // slices] | min)
#   for query in range(8)
        parts[{{ query }}] = add_products(parts[{{ query }}], tile[quad{{ turn }}][{{ query }}], key{{ turn }});
#   endfor
# endfor
    }
# for query in range(8)
    scores[slice][{{ query }}][position] = parts[{{ query }}];
# endfor
}

fn add_products(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return a.w * b.w + (a.z * b.z + (a.y * b.y + (a.x * b.x + sum)));
}

// Turns a page's scores into `weights`. `softmax` is the largest score so far of the work-item's query,
// and the sum of its own weights.
fn weigh(first_position: u32, own_seen: vec2u, softmax: vec2f, item: u32) -> vec2f {
    let query = item % QUERIES;
    var peak = softmax.x;
# for own in range(own_scores)
    let position{{ own }} = (item + {{ own }}u * GROUP) / QUERIES;
    let is_seen{{ own }} = is_seen(first_position + position{{ own }}, own_seen);
    var score{{ own }} = 0.0;
#   for slice in range(slices)
    score{{ own }} += scores[{{ slice }}][query][position{{ own }}];
#   endfor
    peak = max(peak, select(LOWEST, score{{ own }}, is_seen{{ own }}));
# endfor
    own_values[item] = peak;
    workgroupBarrier();
    for (var other = query; other < GROUP; other += QUERIES) {
        peak = max(peak, own_values[other]);
    }
    let rescale = exp(softmax.x - peak);
    if item < QUERIES {
        rescales[item] = rescale;
    }
    var sum = softmax.y * rescale;
# for own in range(own_scores)
    let weight{{ own }} = select(0.0, exp(score{{ own }} - peak), is_seen{{ own }});
    weights[item + {{ own }}u * GROUP] = weight{{ own }};
    sum += weight{{ own }};
# endfor
    return vec2(peak, sum);
}

fn run(group: vec3u, item: u32) {
    let own_tile = query_tile(group.x);
    let span = own_tile.span;
    let first = own_tile.first;
    let end = own_tile.end;
    if first >= end {
        return;
    }
    let kv_head = group.y;
    // Places past the last query repeat it.
    let own_query = min(first + item % QUERIES, end - 1u);
    let own_head = row_head(span, kv_head, own_query);
    for (var quad = item / QUERIES; quad < QUADS; quad += GROUP / QUERIES) {
        tile[quad][item % QUERIES] = queries[own_head * QUADS + quad];
    }
    let own_seen = seen(span, own_query);
    let length = seen(span, end - 1u).y + 1u;
    // Work-items that are in no team begin past the page. Given a condition that is the same for every
    // page, NVIDIA's OpenGL compiler has them miss the barriers.
    let first_value = select(PAGE, item / QUADS, item < TEAMS * QUADS);
    let quad = item % QUADS;
    var softmax = vec2(LOWEST, 0.0);
    var totals: array<vec4f, QUERIES>;
    workgroupBarrier();

    for (var page = seen(span, first).x / PAGE + group.z; page * PAGE < length; page += args.splits) {
        let block = block_of(span, page, kv_head);
        let filled = min(length - page * PAGE, PAGE);
        score_keys(block, filled, item);
        workgroupBarrier();
        softmax = weigh(page * PAGE, own_seen, softmax, item);
        workgroupBarrier();
# for query in range(8)
        totals[{{ query }}] *= rescales[{{ query }}];
# endfor
        // What is past `filled` may be stale, and even NaN.
        for (var start = first_value; start < filled; start += 4u * TEAMS) {
# for turn in range(4)
            let position{{ turn }} = start + {{ turn }}u * TEAMS;
            let value{{ turn }} = load_from_values(block, min(position{{ turn }}, filled - 1u), quad);
# endfor
# for turn in range(4)
            if position{{ turn }} < filled {
#   for query in range(8)
                totals[{{ query }}] += weights[position{{ turn }} * QUERIES + {{ query }}u] * value{{ turn }};
#   endfor
            }
# endfor
        }
        // Nothing depends on it, but without it NVIDIA's OpenGL driver gets the next page wrong.
        workgroupBarrier();
    }

    own_values[item] = softmax.y;
# for query in range(8)
    workgroupBarrier();
    team_sums[item] = totals[{{ query }}];
    workgroupBarrier();
    if item < QUADS && first + {{ query }}u < end {
        store_sum(row_head(span, kv_head, first + {{ query }}u) * args.splits + group.z, item);
    }
# endfor
    if first + item < end {
        var sum = 0.0;
        for (var other = item; other < GROUP; other += QUERIES) {
            sum += own_values[other];
        }
        scales[own_head * args.splits + group.z] = vec2(softmax.x, sum);
    }
}

fn store_sum(result: u32, quad: u32) {
    var sum: vec4f;
    for (var team = 0u; team < TEAMS; team++) {
        sum += team_sums[team * QUADS + quad];
    }
    sums[result * QUADS + quad] = sum;
}
