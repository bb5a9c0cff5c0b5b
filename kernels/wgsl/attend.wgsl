// Paged attention with an online softmax, for a tile of QUERIES that share a KV head.
//
// Groups: tiles from `first_tile`, by KV heads, by KV splits. A span's queries for one KV head are
// counted token by token; each token brings enough tiles for its own, and the spare ones do nothing.
// For each row, head and split, `sums` gets the weighted values, and `scales` the largest score and the
// sum of the weights.
//
// Each page takes three phases, in which the work-items have different jobs: a slice of one position's
// key, some of one query's scores, and one quad of some positions' values.
# include "lib/common.wgsl"
# include "lib/numbers.wgsl"
# include "lib/step.wgsl"
# include "lib/heads.wgsl"
# set slices = group // 64
# set teams = [group // quads, 16] | min
# set own_scores = 512 // group

const QUERIES = 8u;
const SLICES = GROUP / PAGE;
const TEAMS = {{ teams }}u;
// Stands for minus infinity, whose differences would be NaN.
const LOWEST = -1e30;

struct Arguments {
    first_group: GroupOffset,
    heads: HeadsArgument,
    first_tile: u32,
    splits: u32,
}

@group(0) @binding(0) var<storage> table: array<u32>;
@group(0) @binding(1) var<storage> queries: array<vec4f>;
# for cache, format in caches
@group(0) @binding({{ 2 + loop.index0 }}) var<storage> {{ cache }}: array<{{ "vec2u" if format == "bf16" else "u32" }}>;
# endfor
@group(0) @binding(4) var<storage, read_write> sums: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> scales: array<vec2f>;

var<workgroup> tile: array<array<vec4f, QUERIES>, QUADS>;
// Each slice's part of each score, by query and position. A row's spare word spreads it over the banks.
var<workgroup> scores: array<array<array<f32, PAGE + 1u>, QUERIES>, SLICES>;
// By position and query.
var<workgroup> weights: array<f32, PAGE * QUERIES>;
var<workgroup> own_values: array<f32, GROUP>;
var<workgroup> rescales: array<f32, QUERIES>;
var<workgroup> team_sums: array<vec4f, GROUP>;

# for cache, format in caches
fn load_from_{{ cache }}(block: u32, position: u32, quad: u32) -> vec4f {
    let start = block * args.heads.{{ cache }}.block_bytes;
    let place = {{ cache }}_place(position, quad);
#   if format == "bf16"
    return decode_bf16({{ cache }}[start / 8u + place]);
#   else
    let scales = (start + args.heads.{{ cache }}.scales) / 4u;
    let group = quad / {{ cache | upper }}_GROUP * PAGE + position;
#     if format == "nvfp4"
    let scale = decode_e4m3({{ cache }}[scales + group / 4u] >> (8u * (group % 4u))).x;
    return decode_e2m1({{ cache }}[start / 4u + place / 2u] >> (16u * (place % 2u))) * scale;
#     else
    let scale = unpack2x16float({{ cache }}[scales + group / 2u] >> (16u * (group % 2u))).x;
    let codes = {{ cache }}[start / 4u + place];
    return {{ "decode_e4m3(codes)" if format == "fp8" else "byte_levels(codes ^ (128u * EACH_BYTE), 128.0)" }} * scale;
#     endif
#   endif
}

# endfor
// The first and the last position that a span's query sees. Neither falls as the query rises.
fn seen(span: Span, query: u32) -> vec2u {
    let token = query / args.heads.gqa_ratio;
    let position = span.start + token;
    var last = position;
    if args.heads.lookahead == LOOKS_TO_END_OF_SPAN {
        last = span.start + span.tokens - 1u;
    } else if args.heads.lookahead == LOOKS_TO_END_OF_EMBEDS {
        last = last_of_embeds(span.first_row + token);
    }
    let window = args.heads.window;
    return vec2(select(0u, position + 1u - window, window > 0u && position >= window), last);
}

// A query's number among the heads of all rows.
fn row_head(span: Span, kv_head: u32, query: u32) -> u32 {
    let ratio = args.heads.gqa_ratio;
    let head = (args.heads.first_kv_head + kv_head) * ratio + query % ratio;
    return (span.first_row + query / ratio) * args.heads.heads + head;
}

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
    let is_seen{{ own }} = first_position + position{{ own }} - own_seen.x <= own_seen.y - own_seen.x;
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
    let token_tiles = (args.heads.gqa_ratio + QUERIES - 1u) / QUERIES;
    let span = span_of((args.first_tile + group.x) / token_tiles);
    let first = (args.first_tile + group.x - span.first_row * token_tiles) * QUERIES;
    let end = min(first + QUERIES, span.tokens * args.heads.gqa_ratio);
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
