// GEMM and GEMV of packed weights and rows of activations: dense for Linear, and grouped for Experts.
//
// A work-item decodes one row of each panel of a row block into registers, and uses them for a tile
// of TOKENS input rows. A group has LANES such pairs of rows, and K_SPLITS work-items share each
// pair's columns (split-K). With FORMAT defined, every branch on the format is decided by the compiler.

#define K_SPLITS (GROUP / LANES)
#define NO_ROW 0xffffffffu
// A GEMV waits on memory, so it asks for each chunk while it works on the one before.
#define READS_AHEAD (K_SPLITS > 1 && TOKENS == 1)

// Without split-K, a GPU's whole group wants the same inputs, and brings them to local memory together.
#if K_SPLITS == 1 && !defined(VECTOR_SUMS)
#define STAGED
#define INPUT_SPACE local
#else
#define INPUT_SPACE global
#endif

enum {
    EPILOGUE_STORE,
    EPILOGUE_ADD,
    EPILOGUE_GELU,
    EPILOGUE_GELU_TANH,
    // A row block is a panel of a gate and one of its up projection.
    EPILOGUE_GATED,
    // The matrix is an up projection, and the output holds the gate's products.
    EPILOGUE_UP
};
enum { GLU_SILU, GLU_GELU, GLU_CLAMPED };

typedef struct {
    uint kind;
    uint glu;
    float alpha, limit;
} Epilogue;

typedef struct {
    // The outputs and the row blocks of one expert, or of the whole matrix.
    uint outputs;
    uint row_blocks;
    // Consecutive output rows that have the same input row.
    uint fan_out;
    // Where the up projection's part of a gated bias begins.
    uint up_bias;
    Epilogue epilogue;
    Columns output;
} GemmArgument;

#ifdef VECTOR_SUMS
// A processor's vector unit lies along the columns, and adding across it is slow.
typedef float16 Sum;
INLINE Sum add_products(Sum sum, float16 a, float16 b) { return a * b + sum; }
INLINE float total(Sum sum) { return sum16(sum); }
#else
typedef float Sum;
INLINE Sum add_four(Sum sum, float4 a, float4 b) {
    return a.w * b.w + (a.z * b.z + (a.y * b.y + (a.x * b.x + sum)));
}
INLINE Sum add_products(Sum sum, float16 a, float16 b) {
    sum = add_four(add_four(sum, a.lo.lo, b.lo.lo), a.lo.hi, b.lo.hi);
    return add_four(add_four(sum, a.hi.lo, b.hi.lo), a.hi.hi, b.hi.hi);
}
INLINE float total(Sum sum) { return sum; }
#endif

// Each way to multiply has the `Inputs` of one chunk, `Weights` that are made once for the whole
// tile, and `accumulate`.
#ifdef HALF

typedef HalfChunk Inputs;
typedef struct {
    half16 low, high;
    float scale;
} Weights;

// Weights stay within the range of the levels, so 16 products cannot overflow.
INLINE Weights prepare(Format format, Chunk chunk) {
    const float2 peaks = max(fabs(chunk.low_affine), fabs(chunk.high_affine));
    Weights weights;
    weights.scale = max(peaks.x + peaks.y, FLT_MIN);
    const float inverse = 1.0f / weights.scale;
    weights.low = convert_half16(scaled(format, chunk.low, chunk.low_affine * inverse));
    weights.high = convert_half16(scaled(format, chunk.high, chunk.high_affine * inverse));
    return weights;
}

INLINE half2 add_pairs(half2 sum, half8 a, uint4 packed) {
    const half8 b = as_half8(packed);
    return a.s67 * b.s67 + (a.s45 * b.s45 + (a.s23 * b.s23 + (a.s01 * b.s01 + sum)));
}

INLINE Sum accumulate(Format format, Sum sum, Weights weights, INPUT_SPACE const Inputs *x) {
    half2 pair = (half2)((half)0.0f);
    pair = add_pairs(add_pairs(pair, weights.low.lo, x->values[0]), weights.low.hi, x->values[1]);
    pair = add_pairs(add_pairs(pair, weights.high.lo, x->values[2]), weights.high.hi, x->values[3]);
    return (float)(pair.x + pair.y) * (weights.scale * x->scale) + sum;
}

#else

typedef struct {
    float16 low, high;
} Inputs;
typedef Chunk Weights;

// For one token, scaling a run's sum is cheaper than scaling its weights.
INLINE bool scales_sums(Format format) { return TOKENS == 1 && !format.has_minima; }

INLINE Weights prepare(Format format, Chunk chunk) {
    if (!scales_sums(format)) {
        chunk.low = scaled(format, chunk.low, chunk.low_affine);
        chunk.high = scaled(format, chunk.high, chunk.high_affine);
    }
    return chunk;
}

INLINE Sum accumulate(Format format, Sum sum, Weights weights, INPUT_SPACE const Inputs *x) {
    if (!scales_sums(format)) {
        return add_products(add_products(sum, weights.low, x->low), weights.high, x->high);
    }
    sum += add_products((Sum)(0.0f), weights.low, x->low) * weights.low_affine.x;
    return add_products((Sum)(0.0f), weights.high, x->high) * weights.high_affine.x + sum;
}

#endif

// `route` is null, or the tile's expert followed by its rows. A tile's first row always exists.
INLINE uint output_row(global const uint *route, uint rows, uint token) {
    if (route) return route[1 + token];
    const uint row = get_group_id(0) * TOKENS + token;
    return row < rows ? row : NO_ROW;
}

// The chunk where a token's input begins. A place that the tile does not fill repeats its first.
INLINE uint input_start(GemmArgument problem, Shard shard, global const uint *route, uint rows, uint token) {
    const uint row = output_row(route, rows, token);
    return (row == NO_ROW ? output_row(route, rows, 0) : row) / problem.fan_out * shard.chunks;
}

INLINE float glu(Epilogue epilogue, float gate, float up) {
    if (epilogue.glu == GLU_CLAMPED) {
        gate = min(gate, epilogue.limit);
        return gate * sigmoid(epilogue.alpha * gate) * (clamp(up, -epilogue.limit, epilogue.limit) + 1.0f);
    }
    return (epilogue.glu == GLU_GELU ? gelu_tanh(gate) : silu(gate)) * up;
}

INLINE void run_epilogue(GemmArgument problem, uint expert, uint row_block, uint lane, float2 sums,
                         global const float *bias, global float *output) {
    const uint kind = problem.epilogue.kind;
    const uint first_bias = expert * problem.outputs;
    if (kind == EPILOGUE_GATED) {
        const uint col = row_block * PANEL_ROWS + lane;
        if (col >= problem.outputs) return;
        if (bias) sums += (float2)(bias[first_bias + col], bias[problem.up_bias + first_bias + col]);
        output[col] = glu(problem.epilogue, sums.x, sums.y);
        return;
    }
    for (uint panel = 0; panel < 2; panel++) {
        const uint col = (2 * row_block + panel) * PANEL_ROWS + lane;
        if (col >= problem.outputs) return;
        float value = panel == 0 ? sums.x : sums.y;
        if (bias) value += bias[first_bias + col];
        if (kind == EPILOGUE_ADD) value += output[col];
        if (kind == EPILOGUE_UP) value = glu(problem.epilogue, output[col], value);
        if (kind == EPILOGUE_GELU) value *= 0.5f + 0.5f * erf(value * M_SQRT1_2_F);
        if (kind == EPILOGUE_GELU_TANH) value = gelu_tanh(value);
        output[col] = value;
    }
}

// Groups: tiles by runs of row blocks, from `first_row_block` of the matrix or of the tile's expert.
KERNEL gemm(global const uchar *restrict weights, Shard shard, GemmArgument problem, uint first_row_block,
            global const Inputs *restrict input, uint rows, global const uint *restrict routes,
            global const float *restrict bias, global float *restrict output) {
#ifdef FORMAT
    const Format format = {FORMAT};
#else
    const Format format = shard.format;
#endif
    local float2 partial[K_SPLITS][TOKENS][LANES];
    const uint item = get_local_id(0) % LANES;
    const uint lane = item % PANEL_ROWS;
    const uint k_split = K_SPLITS == 1 ? 0 : get_local_id(0) / LANES;
    const uint row_block = first_row_block + get_group_id(1) * (LANES / PANEL_ROWS) + item / PANEL_ROWS;
    global const uint *route = routes ? routes + get_group_id(0) * (1 + TOKENS) : 0;
    const uint expert = route ? route[0] : 0;
    // The row block's number within this shard. Below the shard's first, it wraps around.
    const uint held = expert * problem.row_blocks + row_block - shard.first_row_block;
    const bool active = expert != NO_ROW && row_block < problem.row_blocks && held < shard.row_blocks;

#ifdef STAGED
#define QUADS (uint)(sizeof(Inputs) / sizeof(uint4))
#define MOVES ((TOKENS * QUADS + GROUP - 1) / GROUP)
    // Chunks use the two halves in turn, which saves a barrier.
    local Inputs staged[2][TOKENS];
    // Every work-item must reach the barriers, so all work if the shard has any of the group's row blocks.
    const uint more_row_blocks = LANES / PANEL_ROWS - 1;
    const uint first_held = held - item / PANEL_ROWS;
    if (expert != NO_ROW && first_held + more_row_blocks < shard.row_blocks + more_row_blocks) {
        global const uint4 *quads = (global const uint4 *)input;
        uint sources[MOVES];
        uint4 moved[MOVES];
#pragma unroll
        for (uint move = 0; move < MOVES; move++) {
            const uint quad = min(move * GROUP + item, TOKENS * QUADS - 1);
            sources[move] = input_start(problem, shard, route, rows, quad / QUADS) * QUADS + quad % QUADS;
            moved[move] = quads[sources[move]];
        }
#else
    if (active) {
#endif
        global const uchar *panel = weights + 2 * (active ? held : 0) * shard.panel_bytes;
        uint starts[TOKENS];
        Sum first[TOKENS], second[TOKENS];
#pragma unroll
        for (uint token = 0; token < TOKENS; token++) {
            starts[token] = input_start(problem, shard, route, rows, token);
            first[token] = second[token] = 0.0f;
        }
#define LOAD(side, index) \
    load_chunk(format, shard, panel + side * shard.panel_bytes, lane, min(index, shard.chunks - 1))
        Packed next_a = LOAD(0, k_split);
        Packed next_b = LOAD(1, k_split);
        for (uint index = k_split; index < shard.chunks; index += K_SPLITS) {
#ifdef STAGED
#pragma unroll
            for (uint move = 0; move < MOVES; move++) {
                const uint quad = move * GROUP + item;
                if (quad < TOKENS * QUADS) ((local uint4 *)staged[index % 2])[quad] = moved[move];
                moved[move] = quads[sources[move] + min(index + 1, shard.chunks - 1) * QUADS];
            }
            SYNC();
#endif
            const Packed packed_a = READS_AHEAD ? next_a : LOAD(0, index);
            const Packed packed_b = READS_AHEAD ? next_b : LOAD(1, index);
            if (READS_AHEAD && index + K_SPLITS < shard.chunks) {
                next_a = LOAD(0, index + K_SPLITS);
                next_b = LOAD(1, index + K_SPLITS);
            }
            const Weights a = prepare(format, decode(format, shard, packed_a));
            const Weights b = prepare(format, decode(format, shard, packed_b));
#pragma unroll
            for (uint token = 0; token < TOKENS; token++) {
#ifdef STAGED
                local const Inputs *x = &staged[index % 2][token];
#else
                global const Inputs *x = input + (starts[token] + index);
#endif
                first[token] = accumulate(format, first[token], a, x);
                second[token] = accumulate(format, second[token], b, x);
            }
        }
#pragma unroll
        for (uint token = 0; token < TOKENS; token++) {
            partial[k_split][token][item] = (float2)(total(first[token]), total(second[token]));
        }
    }
#if K_SPLITS > 1
    SYNC();
#endif
    for (uint token = k_split; active && token < TOKENS; token += K_SPLITS) {
        const uint row = output_row(route, rows, token);
        if (row == NO_ROW) break;
        float2 sums = 0.0f;
        for (uint other = 0; other < K_SPLITS; other++) sums += partial[other][token][item];
        run_epilogue(problem, expert, row_block, lane, sums, bias, output + offset_of(problem.output, row));
    }
}
