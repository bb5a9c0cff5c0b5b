// Routing for a mixture of experts; multiply.cl has the grouped GEMM. A pair is one token with one
// of its experts, numbered `token * top_k + rank`.

#define NO_ROW 0xffffffffu
#define MOST_EXPERTS 1024
#define MOST_TOP_K 32

// Orders every float, so that even NaNs fill each rank once. Both zeros are equal.
INLINE uint ordered(float x) {
    const uint bits = x == 0.0f ? 0 : as_uint(x);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// One group for each token. `pairs` gets each pair's expert and number, which is the route of a tile
// of one row. `expert_scales` is null where there are none.
KERNEL choose_experts(global const float *logits, uint stride, uint experts, uint top_k,
                      global const float *expert_scales, global uint2 *pairs, global float *routing_weights) {
    local uint keys[MOST_EXPERTS];
    local float best[MOST_TOP_K];
    local float best_scales[MOST_TOP_K];
    const uint item = get_local_id(0);
    const uint first = get_group_id(0) * top_k;
    logits += get_group_id(0) * stride;
    for (uint expert = item; expert < experts; expert += GROUP) keys[expert] = ordered(logits[expert]);
    SYNC();
    for (uint expert = item; expert < experts; expert += GROUP) {
        const uint key = keys[expert];
        uint rank = 0;
        for (uint other = 0; other < experts; other++) {
            rank += (keys[other] > key) | ((keys[other] == key) & (other < expert));
        }
        if (rank < top_k) {
            best[rank] = logits[expert];
            best_scales[rank] = expert_scales ? expert_scales[expert] : 1.0f;
            pairs[first + rank] = (uint2)(expert, first + rank);
        }
    }
    SYNC();
    for (uint rank = item; rank < top_k; rank += GROUP) {
        float sum = 0.0f;
        for (uint other = 0; other < top_k; other++) sum += exp(best[other] - best[0]);
        routing_weights[first + rank] = exp(best[rank] - best[0]) / sum * best_scales[rank];
    }
}

// One group. It sorts the pairs into `tiles` routes, each an expert and `tile_rows` of its pairs.
// Unused places hold NO_ROW. The order within an expert varies, but no result depends on it.
KERNEL sort_pairs(global const uint2 *pairs, uint count, uint experts, uint tile_rows, uint tiles,
                  global uint *routes) {
    local uint next[MOST_EXPERTS];
    const uint item = get_local_id(0);
    const uint words = 1 + tile_rows;
    for (uint expert = item; expert < experts; expert += GROUP) next[expert] = 0;
    for (uint word = item; word < tiles * words; word += GROUP) routes[word] = NO_ROW;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    for (uint pair = item; pair < count; pair += GROUP) atomic_inc(&next[pairs[pair].x]);
    SYNC();
    if (item == 0) {
        uint place = 0;
        for (uint expert = 0; expert < experts; expert++) {
            const uint rows = next[expert];
            next[expert] = place;
            place += (rows + tile_rows - 1) / tile_rows * tile_rows;
        }
    }
    SYNC();
    for (uint pair = item; pair < count; pair += GROUP) {
        const uint expert = pairs[pair].x;
        const uint place = atomic_inc(&next[expert]);
        global uint *route = routes + place / tile_rows * words;
        if (place % tile_rows == 0) route[0] = expert;
        route[1 + place % tile_rows] = pair;
    }
}

// One work-item for each quad of each token. `shared` is null without a shared expert. `adds` says
// whether the output is the residual.
KERNEL add_experts(global const float4 *routed, global const float *routing_weights, uint top_k,
                   global const float4 *shared, global const float *logits, Columns score, uint quads,
                   uint adds, global float4 *output) {
    const uint quad = get_global_id(0);
    const uint row = get_global_id(1);
    if (quad >= quads) return;
    float4 sum = 0.0f;
    for (uint pair = row * top_k; pair < (row + 1) * top_k; pair++) {
        sum += routing_weights[pair] * routed[pair * quads + quad];
    }
    if (shared) sum += sigmoid(logits[offset_of(score, row)]) * shared[row * quads + quad];
    output[row * quads + quad] = adds ? output[row * quads + quad] + sum : sum;
}
