// What the two kernels of paged attention share. Each has an online softmax, for a tile of QUERIES that
// share a KV head.
//
// Groups: tiles from `first_tile`, by KV heads, by KV splits. A span's queries for one KV head are
// counted token by token; each token brings enough tiles for its own, and the spare ones do nothing.
// For each row, head and split, `sums` gets the weighted values, and `scales` the score that the weights
// are relative to and their sum.

const QUERIES = {{ queries }}u;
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

// A group's queries: those of `span` from `first` and before `end`.
struct QueryTile {
    span: Span,
    first: u32,
    end: u32,
}

fn query_tile(group: u32) -> QueryTile {
    let token_tiles = (args.heads.gqa_ratio + QUERIES - 1u) / QUERIES;
    let span = span_of((args.first_tile + group) / token_tiles);
    let first = (args.first_tile + group - span.first_row * token_tiles) * QUERIES;
    return QueryTile(span, first, min(first + QUERIES, span.tokens * args.heads.gqa_ratio));
}

fn is_seen(position: u32, own_seen: vec2u) -> bool {
    // Below the first, it wraps around.
    return position - own_seen.x <= own_seen.y - own_seen.x;
}
