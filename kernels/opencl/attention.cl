// Paged attention with an online softmax. A quad is four consecutive values. A group has 64
// work-items: one for each position of a page, and also one for each quad of the largest head.
// With KEYS and VALUES defined, the compiler knows their formats.

#define MOST_DIM 256
// Queries that share each key and value that is read: the lanes of a float8.
#define QUERIES 8
// Stands for minus infinity, whose differences would be NaN.
#define LOWEST -1e30f

typedef struct {
    uint heads;
    // Query heads for each KV head.
    uint gqa_ratio;
    uint dim;
    uint quads;
    // The KV heads that these allocations hold.
    uint first_kv_head;
    uint kv_heads;
    // Whether a token sees all of its span, rather than what came before it.
    uint bidirectional;
    KvBlockLayout keys, values;
} HeadsArgument;

typedef struct {
    Columns query, key, value;
    float query_epsilon, key_epsilon;
    uint pairs;
    float amplitude;
} AppendArgument;

INLINE HeadsArgument specialised(HeadsArgument heads) {
#ifdef KEYS
    heads.keys.format = KEYS;
    heads.values.format = VALUES;
#endif
    return heads;
}

// Groups: tokens, by a KV head's key, value and queries, by KV heads. It normalises and rotates one
// head, and puts it in the cache or, scaled, in `queries`. A norm is null where there is none.
// `rope_table` has each pair's frequency and axis.
KERNEL append(global const uint *table, HeadsArgument shape, AppendArgument inputs, global const float *query,
              global const float *key, global const float *value, global const float *query_norm,
              global const float *key_norm, global const float2 *rope_table, global float4 *queries,
              global uchar *keys, global uchar *values) {
    local float head[MOST_DIM];
    local float shared[GROUP];
    const HeadsArgument heads = specialised(shape);
    const uint item = get_local_id(0);
    const uint row = get_group_id(0);
    const uint part = get_group_id(1);
    const bool is_key = part == 0;
    const bool is_value = part == 1;
    const uint kv_head = heads.first_kv_head + get_group_id(2);
    const uint index = part < 2 ? kv_head : kv_head * heads.gqa_ratio + part - 2;
    global const float *source = is_key     ? key + offset_of(inputs.key, row)
                                 : is_value ? value + offset_of(inputs.value, row)
                                            : query + offset_of(inputs.query, row);
    global const float *norm = is_key ? key_norm : is_value ? 0 : query_norm;

    float squares = 0.0f;
    for (uint i = item; i < 4 * heads.quads; i += GROUP) {
        head[i] = i < heads.dim ? source[index * heads.dim + i] : 0.0f;
        squares += head[i] * head[i];
    }
    const float epsilon = is_key ? inputs.key_epsilon : inputs.query_epsilon;
    const float factor = rsqrt(group_sum(squares, shared) / heads.dim + epsilon);
    for (uint i = item; norm && i < heads.dim; i += GROUP) head[i] *= factor * norm[i];
    SYNC();
    for (uint pair = item; !is_value && pair < inputs.pairs; pair += GROUP) {
        const float angle = token_at(table, row)->coordinates[(uint)rope_table[pair].y] * rope_table[pair].x;
        const float sine = sin(angle);
        const float cosine = cos(angle);
        const float x = head[pair];
        const float y = head[pair + inputs.pairs];
        head[pair] = (x * cosine - y * sine) * inputs.amplitude;
        head[pair + inputs.pairs] = (y * cosine + x * sine) * inputs.amplitude;
    }
    SYNC();

    if (item >= heads.quads) return;
    if (part >= 2) {
        const float4 quad = vload4(item, head) * rsqrt((float)heads.dim);
        queries[(row * heads.heads + index) * heads.quads + item] = quad;
        return;
    }
    const Span span = span_of(table, row);
    const uint position = span.start + row - span.first_row;
    const uint offset = position % PAGE;
    const uint block = table[span.block_table + position / PAGE] * heads.kv_heads + get_group_id(2);
    const KvBlockLayout cache = is_key ? heads.keys : heads.values;
    const uint place = is_key ? item * PAGE + offset : offset * heads.quads + item;
    global uchar *blocks = is_key ? keys : values;
    store_quad(cache, blocks + block * cache.block_bytes, place, offset, item, head, heads.quads);
}

// Groups: tiles of QUERIES from `first_tile`, by KV heads, by KV splits. A span's queries for one KV
// head are counted token by token; each token brings enough tiles for its own, and the spare ones do
// nothing.
// For each row, head and split, `sums` gets the weighted values, and `scales` the largest score and
// the sum of the weights.
KERNEL attend(global const uint *restrict table, HeadsArgument shape, uint first_tile,
              global const float *restrict queries,
              global const uchar *restrict keys, global const uchar *restrict values,
              global float *restrict sums, global float2 *restrict scales) {
    local float8 tile[MOST_DIM];
    local float8 weights[PAGE];
    local float8 peaks[8];
    const HeadsArgument heads = specialised(shape);
    const uint item = get_local_id(0);
    const uint splits = get_num_groups(2);
    const uint dims = 4 * heads.quads;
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
    // The last position that each query sees.
    const uint8 last_seen = span.start + (heads.bidirectional ? (uint8)(span.tokens - 1) : tokens);
    const uint length = last_seen.s7 + 1;
    // Small heads leave work-items over, so several teams share a page's values.
    const uint teams = GROUP / heads.quads;
    const uint team = item / heads.quads;
    const uint quad = item % heads.quads;
    float8 peak = LOWEST;
    float8 weight = 0.0f;
    float8 x = 0.0f;
    float8 y = 0.0f;
    float8 z = 0.0f;
    float8 w = 0.0f;
    SYNC();

    for (uint page = get_group_id(2); page * PAGE < length; page += splits) {
        const uint block = table[span.block_table + page] * heads.kv_heads + get_group_id(1);
        const uint filled = min(length - page * PAGE, (uint)PAGE);
        global const uchar *page_keys = keys + block * heads.keys.block_bytes;
        float8 score = 0.0f;
#pragma unroll 8
        for (uint i = 0; i < (item < filled ? heads.quads : 0); i++) {
            const float4 key = load_quad(heads.keys, page_keys, i * PAGE + item, item, i);
            score += tile[4 * i] * key.x;
            score += tile[4 * i + 1] * key.y;
            score += tile[4 * i + 2] * key.z;
            score += tile[4 * i + 3] * key.w;
        }
        const int8 seen = page * PAGE + item <= last_seen;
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
        x *= rescale, y *= rescale, z *= rescale, w *= rescale;
        SYNC();
        global const uchar *page_values = values + block * heads.values.block_bytes;
#pragma unroll 8
        for (uint i = team; i < (team < teams ? filled : 0); i += teams) {
            const float4 value = load_quad(heads.values, page_values, i * heads.quads + quad, i, quad);
            const float8 factor = weights[i];
            x += factor * value.x, y += factor * value.y, z += factor * value.z, w += factor * value.w;
        }
        SYNC();
    }

    tile[4 * item] = x, tile[4 * item + 1] = y, tile[4 * item + 2] = z, tile[4 * item + 3] = w;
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

// Work-items: a head's elements, by heads, by tokens. `gate` is null where there is none.
KERNEL merge_splits(global const float *restrict sums, global const float2 *restrict scales, uint splits,
                    uint dim, global const float *restrict gate, Columns gate_columns,
                    global float *restrict output, uint stride) {
    const uint i = get_global_id(0);
    const uint head = get_global_id(1);
    const uint row = get_global_id(2);
    if (i >= dim) return;
    const uint first = (row * get_global_size(1) + head) * splits;
    const uint dims = (dim + 3) & ~3u;
    float peak = LOWEST;
    float weight = 0.0f;
    float sum = 0.0f;
    for (uint split = first; split < first + splits; split++) peak = max(peak, scales[split].x);
    for (uint split = first; split < first + splits; split++) {
        const float rescale = exp(scales[split].x - peak);
        weight += rescale * scales[split].y;
        sum += rescale * sums[split * dims + i];
    }
    if (gate) sum *= sigmoid(gate[offset_of(gate_columns, row) + head * dim + i]);
    output[row * stride + head * dim + i] = sum / weight;
}
