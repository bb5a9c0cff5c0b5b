// Attention on matrix units, with factors in half precision and sums in single.
//
// A head goes through `staged` in slices of 64 values. Its first QUERIES rows hold the queries, and
// later their weights; the others hold a page's keys, and later its values. Either product is then
// QUERIES by 64, and each sub-group has 16 rows of it.
//
// A matrix's rows cannot be scaled in registers. So weights are relative to a score that may lag behind
// the largest, and the totals make a trip through workgroup memory only when it lags too far.
# include "lib/common.wgsl"
# include "lib/numbers.wgsl"
# include "lib/step.wgsl"
# include "lib/heads.wgsl"
# include "lib/attend.wgsl"
# set staged_rows = queries + 64
# set staged_fours = 16
# include "lib/matrices.wgsl"
# set slices = (quads + 15) // 16
# set parts_across = parts * 16 // queries
# set down = range(16 // matrix_size)
# set across = range(64 // parts_across // matrix_size)

const PARTS_ACROSS = {{ parts_across }}u;
// The work-items that share one query's scores.
const SHARES = GROUP / QUERIES;
// The exponential of this fits a half.
const MOST_LAG = 8.0;
const SUMS_PITCH = 68u;

// A page's scores, or a slice of the totals.
var<workgroup> exchanged: array<f32, QUERIES * SUMS_PITCH>;
var<workgroup> own_values: array<f32, GROUP>;
var<workgroup> row_heads: array<u32, QUERIES>;
var<workgroup> rescales: array<f32, QUERIES>;
// Whether this page's scores have outrun any query's.
var<workgroup> is_outrun: atomic<u32>;

fn exchanged_four(query: u32, four: u32) -> vec4f {
    let start = query * SUMS_PITCH + 4u * four;
    return vec4(exchanged[start], exchanged[start + 1u], exchanged[start + 2u], exchanged[start + 3u]);
}

fn stage_queries(slice: u32, item: u32) {
# for move in range(16 * queries // group)
    {
        let unit = item + {{ move }}u * GROUP;
        let quad = 16u * slice + unit % 16u;
        let read = queries[row_heads[unit / 16u] * QUADS + min(quad, QUADS - 1u)];
        stage(unit / 16u, unit % 16u, vec4<f16>(select(vec4f(), read, quad < QUADS)));
    }
# endfor
}

# for cache, format in caches
// What is past `filled` may be stale, and even NaN.
fn stage_{{ cache }}(block: u32, filled: u32, slice: u32, item: u32) {
    // Each turn has two reads under way together. Neighbours read neighbouring quads of the cache.
    for (var first = item; first < 16u * PAGE; first += 2u * GROUP) {
#   for move in range(2)
        let unit{{ move }} = first + {{ move }}u * GROUP;
        let position{{ move }} = unit{{ move }} {{ "% PAGE" if cache == "keys" else "/ 16u" }};
        let quad{{ move }} = 16u * slice + unit{{ move }} {{ "/ PAGE" if cache == "keys" else "% 16u" }};
        let read{{ move }} = load_from_{{ cache }}(block, position{{ move }}, min(quad{{ move }}, QUADS - 1u));
#   endfor
#   for move in range(2)
        let kept{{ move }} = select(vec4f(), read{{ move }}, position{{ move }} < filled && quad{{ move }} < QUADS);
        stage(QUERIES + position{{ move }}, quad{{ move }} % 16u, vec4<f16>(kept{{ move }}));
#   endfor
    }
}

# endfor
// Turns a page's scores into staged weights. `softmax` is the score that the work-item's query's weights
// are relative to, and the sum of its own.
fn weigh(page: u32, own_seen: vec2u, softmax: vec2f, item: u32) -> vec2f {
    let query = item / SHARES;
    let share = item % SHARES;
    var peak = LOWEST;
# for own in range(16 * queries // group)
    let four{{ own }} = share + {{ own }}u * SHARES;
    var scores{{ own }} = exchanged_four(query, four{{ own }});
#   for col in range(4)
    if !is_seen(page * PAGE + 4u * four{{ own }} + {{ col }}u, own_seen) {
        scores{{ own }}[{{ col }}] = LOWEST;
    }
    peak = max(peak, scores{{ own }}[{{ col }}]);
#   endfor
# endfor
    own_values[item] = peak;
    workgroupBarrier();
    for (var other = 0u; other < SHARES; other++) {
        peak = max(peak, own_values[query * SHARES + other]);
    }
    let base = select(softmax.x, peak, peak > softmax.x + MOST_LAG);
    let rescale = exp(softmax.x - base);
    if share == 0u {
        rescales[query] = rescale;
        // Until a query has seen a position, its totals are zero.
        if base != softmax.x && softmax.x != LOWEST {
            atomicStore(&is_outrun, 1u);
        }
    }
    var sum = softmax.y * rescale;
# for own in range(16 * queries // group)
    let weights{{ own }} = vec4<f16>(select(exp(scores{{ own }} - base), vec4f(), scores{{ own }} == vec4(LOWEST)));
    stage(query, four{{ own }}, weights{{ own }});
    sum += dot(vec4f(weights{{ own }}), vec4(1.0));
# endfor
    return vec2(base, sum);
}

fn rescale_slice(item: u32) {
    for (var unit = item; unit < QUERIES * 64u; unit += GROUP) {
        exchanged[unit / 64u * SUMS_PITCH + unit % 64u] *= rescales[unit / 64u];
    }
}

fn store_slice(slice: u32, count: u32, split: u32, item: u32) {
    for (var unit = item; unit < count * 16u; unit += GROUP) {
        let quad = 16u * slice + unit % 16u;
        if quad < QUADS {
            sums[(row_heads[unit / 16u] * args.splits + split) * QUADS + quad] = exchanged_four(unit / 16u, unit % 16u);
        }
    }
}

// A sub-group's part of the product of what is staged is added to the matrices whose names begin alike.
# macro add_products(name, by_keys)
        for (var k = 0u; k < 64u; k += SIZE) {
#   for m in down
            let left{{ m }} = coopLoadT<Left>(&staged[staged_at(top + {{ m }}u * SIZE, k)], STRIDE);
#   endfor
#   for n in across
#     if by_keys
            let right{{ n }} = coopLoad<Right>(&staged[staged_at(QUERIES + side + {{ n }}u * SIZE, k)], STRIDE);
#     else
            let right{{ n }} = coopLoadT<Right>(&staged[staged_at(QUERIES + k, side + {{ n }}u * SIZE)], STRIDE);
#     endif
#     for m in down
            {{ name }}_{{ m }}_{{ n }} = coopMultiplyAdd(left{{ m }}, right{{ n }}, {{ name }}_{{ m }}_{{ n }});
#     endfor
#   endfor
        }
# endmacro
// Those matrices are written to `exchanged`, or read back from it.
# macro exchange(name, reads=false)
        workgroupBarrier();
#   for m in down
#     for n in across
#       set place = "&exchanged[(top + %du * SIZE) * SUMS_PITCH + side + %du * SIZE], SUMS_PITCH" | format(m, n)
#       if reads
        {{ name }}_{{ m }}_{{ n }} = coopLoadT<Sums>({{ place }});
#       else
        coopStoreT({{ name }}_{{ m }}_{{ n }}, {{ place }});
#       endif
#     endfor
#   endfor
        workgroupBarrier();
# endmacro
# macro declare(name)
#   for m in down
#     for n in across
    var {{ name }}_{{ m }}_{{ n }} = Sums();
#     endfor
#   endfor
# endmacro

fn attend(tile: QueryTile, kv_head: u32, split: u32, item: u32) {
    let span = tile.span;
    let count = tile.end - tile.first;
    // Places past the last query repeat it.
    let own_query = tile.first + min(item / SHARES, count - 1u);
    let own_seen = seen(span, own_query);
    if item % SHARES == 0u {
        row_heads[item / SHARES] = row_head(span, kv_head, own_query);
    }
    let top = own_part() / PARTS_ACROSS * 16u;
    let side = own_part() % PARTS_ACROSS * (64u / PARTS_ACROSS);
    let length = seen(span, tile.end - 1u).y + 1u;
    var softmax = vec2(LOWEST, 0.0);
# for slice in range(slices)
{{ declare("totals" ~ slice) }}
# endfor

    for (var page = seen(span, tile.first).x / PAGE + split; page * PAGE < length; page += args.splits) {
        let block = block_of(span, page, kv_head);
        let filled = min(length - page * PAGE, PAGE);
        if item == 0u {
            atomicStore(&is_outrun, 0u);
        }
{{ declare("scores") }}
        for (var slice = 0u; slice < {{ slices }}u; slice++) {
            workgroupBarrier();
            stage_queries(slice, item);
            stage_keys(block, filled, slice, item);
            workgroupBarrier();
{{ add_products("scores", true) }}
        }
{{ exchange("scores") }}
        softmax = weigh(page, own_seen, softmax, item);
        if workgroupUniformLoad(&is_outrun) != 0u {
# for slice in range(slices)
{{ exchange("totals" ~ slice) }}
            rescale_slice(item);
{{ exchange("totals" ~ slice, reads=true) }}
# endfor
        }
# for slice in range(slices)
        stage_values(block, filled, {{ slice }}u, item);
        workgroupBarrier();
{{ add_products("totals" ~ slice, false) }}
        workgroupBarrier();
# endfor
    }

    own_values[item] = softmax.y;
# for slice in range(slices)
{{ exchange("totals" ~ slice) }}
    store_slice({{ slice }}u, count, split, item);
# endfor
    if item % SHARES == 0u && item / SHARES < count {
        var sum = 0.0;
        for (var other = 0u; other < SHARES; other++) {
            sum += own_values[item + other];
        }
        scales[row_heads[item / SHARES] * args.splits + split] = vec2(softmax.x, sum);
    }
}

fn run(group: vec3u, item: u32) {
    let tile = query_tile(group.x);
    if tile.first < tile.end {
        attend(tile, group.y, group.z, item);
    }
}
