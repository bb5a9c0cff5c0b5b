// Paged attention with an online softmax. A quad is four consecutive values. A group has 64
// work-items: one for each position of a page, and also one for each OWN_QUADS quads of a head.
// With KEYS and VALUES defined, the compiler knows their formats.

#define MOST_DIM (4 * GROUP * OWN_QUADS)
// Queries that share each key and value that is read: the lanes of a float8.
#define QUERIES 8

// How far ahead of itself a token sees.
enum { LOOKS_NO_FURTHER, LOOKS_TO_END_OF_EMBEDS, LOOKS_TO_END_OF_SPAN };
enum { QUERY, KEY, VALUE };

typedef struct {
    uint heads;
    // Query heads for each KV head.
    uint gqa_ratio;
    uint dim;
    // The KV heads that these allocations hold.
    uint first_kv_head;
    uint kv_heads;
    uint lookahead;
    // Zero without one.
    uint window;
    KvBlockLayout keys, values;
} HeadsArgument;

typedef struct {
    Columns query, key, value;
    // Negative where there is no norm.
    float query_epsilon, key_epsilon, value_epsilon;
    uint pairs;
    float amplitude;
    float scale;
    float growth_beta;
    uint growth_period;
} AppendArgument;

INLINE HeadsArgument specialised(HeadsArgument heads) {
#ifdef KEYS
    heads.keys.format = KEYS;
    heads.values.format = VALUES;
#endif
    return heads;
}

// The block of one of a span's pages, for a KV head that counts from `first_kv_head`.
INLINE uint block_of(global const uint *table, HeadsArgument heads, Span span, uint page, uint kv_head) {
    return table[(heads.window ? span.window_table : span.block_table) + page] * heads.kv_heads + kv_head;
}

// Groups: tokens, by a KV head's queries, key and value, by KV heads. It normalises and rotates one
// head, and puts it in the cache or, scaled, in `queries`. `constants` has the weights of the three
// norms, and then each pair's frequency and axis.
KERNEL append(global const uint *table, HeadsArgument shape, AppendArgument inputs, global const float *query,
              global const float *key, global const float *value, global const float *constants,
              global float4 *queries, global uchar *keys, global uchar *values) {
    local float head[MOST_DIM];
    local float shared[GROUP];
    const HeadsArgument heads = specialised(shape);
    const uint quads = (heads.dim + 3) / 4;
    const uint item = get_local_id(0);
    const uint row = get_group_id(0);
    const uint part = get_group_id(1);
    const uint kind = sub_sat(part + 1, heads.gqa_ratio);
    const uint kv_head = heads.first_kv_head + get_group_id(2);
    const uint index = kind == QUERY ? kv_head * heads.gqa_ratio + part : kv_head;
    global const float *source = kind == KEY     ? key + offset_of(inputs.key, row)
                                 : kind == VALUE ? value + offset_of(inputs.value, row)
                                                 : query + offset_of(inputs.query, row);
    const float epsilon = kind == KEY     ? inputs.key_epsilon
                          : kind == VALUE ? inputs.value_epsilon
                                          : inputs.query_epsilon;

    float squares = 0.0f;
    for (uint i = item; i < 4 * quads; i += GROUP) {
        head[i] = i < heads.dim ? source[index * heads.dim + i] : 0.0f;
        squares += head[i] * head[i];
    }
    const float factor = rsqrt(group_sum(squares, shared) / heads.dim + epsilon);
    for (uint i = item; epsilon >= 0.0f && i < heads.dim; i += GROUP) {
        head[i] *= factor * constants[kind * heads.dim + i];
    }
    SYNC();
    for (uint pair = item; kind != VALUE && pair < inputs.pairs; pair += GROUP) {
        const float2 rope = vload2(pair, constants + 3 * heads.dim);
        const float angle = token_at(table, row)->coordinates[(uint)rope.y] * rope.x;
        const float sine = sin(angle);
        const float cosine = cos(angle);
        const float x = head[pair];
        const float y = head[pair + inputs.pairs];
        head[pair] = (x * cosine - y * sine) * inputs.amplitude;
        head[pair + inputs.pairs] = (y * cosine + x * sine) * inputs.amplitude;
    }
    SYNC();

    const Span span = span_of(table, row);
    const uint position = span.start + row - span.first_row;
    if (kind == QUERY) {
        const float growth = 1.0f + inputs.growth_beta * log1p((float)(position / inputs.growth_period));
        for (uint quad = item; quad < quads; quad += GROUP) {
            queries[(row * heads.heads + index) * quads + quad] = vload4(quad, head) * (inputs.scale * growth);
        }
        return;
    }
    const uint offset = position % PAGE;
    const uint block = block_of(table, heads, span, position / PAGE, get_group_id(2));
    const KvBlockLayout cache = kind == KEY ? heads.keys : heads.values;
    global uchar *blocks = kind == KEY ? keys : values;
    for (uint quad = item; quad < quads; quad += GROUP) {
        const uint place = kind == KEY ? quad * PAGE + offset : offset * quads + quad;
        store_quad(cache, blocks + block * cache.block_bytes, place, offset, quad, head, quads);
    }
}

// The last position that each of eight of a span's tokens sees.
INLINE uint8 last_seen_by(global const uint *table, HeadsArgument heads, Span span, uint8 tokens) {
    if (heads.lookahead == LOOKS_NO_FURTHER) return span.start + tokens;
    if (heads.lookahead == LOOKS_TO_END_OF_SPAN) return (uint8)(span.start + span.tokens - 1);
#define LAST(lane) token_at(table, span.first_row + tokens.s##lane)->last_of_embeds
    return (uint8)(LAST(0), LAST(1), LAST(2), LAST(3), LAST(4), LAST(5), LAST(6), LAST(7));
}

// Groups: tiles of QUERIES from `first_tile`, by KV heads, by KV splits. A span's queries for one KV
// head are counted token by token; each token brings enough tiles for its own, and the spare ones do
// nothing.
// For each row, head and split, `sums` gets the weighted values, and `scales` the largest score and
// the sum of the weights.
KERNEL attend(global const uint *restrict table, HeadsArgument shape, uint first_tile, uint splits,
              global const float *restrict queries,
              global const uchar *restrict keys, global const uchar *restrict values,
              global float *restrict sums, global float2 *restrict scales) {
    local float8 tile[MOST_DIM];
    local float8 weights[PAGE];
    local float8 peaks[8];
    const HeadsArgument heads = specialised(shape);
    const uint item = get_local_id(0);
    const uint quads = (heads.dim + 3) / 4;
    const uint dims = 4 * quads;
    const uint tiles = (heads.gqa_ratio + QUERIES - 1) / QUERIES;
    const Span span = span_of(table, (first_tile + get_group_id(0)) / tiles);
    const uint first = (first_tile + get_group_id(0) - span.first_row * tiles) * QUERIES;
    const uint end = min(first + QUERIES, span.tokens * heads.gqa_ratio);
    if (first >= end) return;

    const uint first_head = (heads.first_kv_head + get_group_id(1)) * heads.gqa_ratio;
#define ROW_HEAD(query) \
    ((span.first_row + (query) / heads.gqa_ratio) * heads.heads + first_head + (query) % heads.gqa_ratio)
    for (uint query = 0; query < QUERIES; query++) {
        global const float *source = queries + ROW_HEAD(min(first + query, end - 1)) * dims;
        for (uint i = item; i < dims; i += GROUP) ((local float *)tile)[i * QUERIES + query] = source[i];
    }
    const uint8 tokens = min(first + (uint8)(0, 1, 2, 3, 4, 5, 6, 7), end - 1) / heads.gqa_ratio;
    // The positions that each query sees. Neither end falls as the query rises.
    const uint8 first_seen = heads.window ? sub_sat(span.start + tokens + 1, (uint8)(heads.window)) : (uint8)(0);
    const uint8 last_seen = last_seen_by(table, heads, span, tokens);
    const uint length = last_seen.s7 + 1;
    // Small heads leave work-items over, so several teams share a page's values.
    const uint members = (quads + OWN_QUADS - 1) / OWN_QUADS;
    const uint teams = GROUP / members;
    const uint team = item / members;
    const uint member = item % members;
    float8 peak = LOWEST;
    float8 weight = 0.0f;
    float8 x[OWN_QUADS], y[OWN_QUADS], z[OWN_QUADS], w[OWN_QUADS];
#pragma unroll
    for (uint own = 0; own < OWN_QUADS; own++) x[own] = y[own] = z[own] = w[own] = 0.0f;
    SYNC();

    for (uint page = first_seen.s0 / PAGE + get_group_id(2); page * PAGE < length; page += splits) {
        const uint block = block_of(table, heads, span, page, get_group_id(1));
        const uint filled = min(length - page * PAGE, (uint)PAGE);
        global const uchar *page_keys = keys + block * heads.keys.block_bytes;
        float8 score = 0.0f;
#pragma unroll 8
        for (uint i = 0; i < (item < filled ? quads : 0); i++) {
            const float4 key = load_quad(heads.keys, page_keys, i * PAGE + item, item, i);
            score += tile[4 * i] * key.x;
            score += tile[4 * i + 1] * key.y;
            score += tile[4 * i + 2] * key.z;
            score += tile[4 * i + 3] * key.w;
        }
        const int8 seen = (page * PAGE + item >= first_seen) & (page * PAGE + item <= last_seen);
        weights[item] = score = select((float8)(LOWEST), score, seen);
        SYNC();
        float part = LOWEST;
        for (uint i = item; i < PAGE * QUERIES; i += GROUP) part = max(part, ((local float *)weights)[i]);
        ((local float *)peaks)[item] = part;
        SYNC();
        const float8 before = peak;
        for (uint i = 0; i < 8; i++) peak = max(peak, peaks[i]);
        const float8 rescale = exp(before - peak);
        const float8 probability = select((float8)(0.0f), exp(score - peak), seen);
        weights[item] = probability;
        weight = weight * rescale + probability;
#pragma unroll
        for (uint own = 0; own < OWN_QUADS; own++) {
            x[own] *= rescale, y[own] *= rescale, z[own] *= rescale, w[own] *= rescale;
        }
        SYNC();
        global const uchar *page_values = values + block * heads.values.block_bytes;
#pragma unroll 8
        for (uint i = team; i < (team < teams ? filled : 0); i += teams) {
            const float8 factor = weights[i];
#pragma unroll
            for (uint own = 0; own < OWN_QUADS; own++) {
                // A place past the head repeats its last quad, and is not stored.
                const uint quad = min(own * members + member, quads - 1);
                const float4 value = load_quad(heads.values, page_values, i * quads + quad, i, quad);
                x[own] += factor * value.x, y[own] += factor * value.y;
                z[own] += factor * value.z, w[own] += factor * value.w;
            }
        }
        SYNC();
    }

#pragma unroll
    for (uint own = 0; own < OWN_QUADS; own++) {
        const uint quad = own * members + member;
        if (team >= teams || quad >= quads) continue;
        local float8 *totals = tile + 4 * (team * quads + quad);
        totals[0] = x[own], totals[1] = y[own], totals[2] = z[own], totals[3] = w[own];
    }
    weights[item] = weight;
    if (item == 0) peaks[0] = peak;
    SYNC();
    for (uint query = 0; first + query < end; query++) {
        const uint result = ROW_HEAD(first + query) * splits + get_group_id(2);
        for (uint i = item; i < dims; i += GROUP) {
            float sum = 0.0f;
            for (uint other = 0; other < teams; other++) {
                sum += ((local float *)tile)[(other * dims + i) * QUERIES + query];
            }
            sums[result * dims + i] = sum;
        }
    }
    if (first + item < end) {
        float sum = 0.0f;
        for (uint i = 0; i < PAGE; i++) sum += ((local float *)weights)[i * QUERIES + item];
        const uint result = ROW_HEAD(first + item) * splits + get_group_id(2);
        scales[result] = (float2)(((local float *)peaks)[item], sum);
    }
}
