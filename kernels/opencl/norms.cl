// The norms that are not part of attention or the delta net.

// One group for each row. `bias` is null where there is none.
KERNEL norm(global const float *restrict input, uint stride, uint cols, uint centred,
            global const float *restrict weight, global const float *restrict bias, float epsilon,
            global float *restrict output, Columns columns) {
    local float sums[GROUP];
    local float squares[GROUP];
    input += get_group_id(0) * stride;
    output += offset_of(columns, get_group_id(0));
    float sum = 0.0f;
    float square = 0.0f;
    for (uint col = get_local_id(0); centred && col < cols; col += GROUP) sum += input[col];
    const float mean = group_sum(sum, sums) / cols;
    for (uint col = get_local_id(0); col < cols; col += GROUP) {
        square += (input[col] - mean) * (input[col] - mean);
    }
    const float factor = rsqrt(group_sum(square, squares) / cols + epsilon);
    for (uint col = get_local_id(0); col < cols; col += GROUP) {
        output[col] = (input[col] - mean) * factor * weight[col] + (bias ? bias[col] : 0.0f);
    }
}

// The chunk's own scale keeps activations of any size in half's range. `weight` may be null.
INLINE void pack_chunk(global const float8 *input, global const float8 *weight, float factor,
                       global HalfChunk *output) {
    float8 values[4];
    float8 peaks = 0.0f;
#pragma unroll
    for (uint i = 0; i < 4; i++) {
        values[i] = weight ? input[i] * factor * weight[i] : input[i];
        peaks = max(peaks, fabs(values[i]));
    }
    const float4 four = max(peaks.lo, peaks.hi);
    const float scale = max(max(max(four.x, four.y), max(four.z, four.w)), FLT_MIN);
#pragma unroll
    for (uint i = 0; i < 4; i++) vstorea_half8(values[i] / scale, i, (global half *)output->values);
    output->scale = scale;
}

// A GEMM's input: RMS-normalised if there is a `weight`, and written to whichever of `floats` and
// `packed` is not null. Groups: rows by parts of a row. With a norm, there is one part.
KERNEL prepare(global const float4 *restrict input, global const float4 *restrict weight, float epsilon,
               uint cols, uint parts, global float4 *restrict floats, global HalfChunk *restrict packed) {
    local float shared[GROUP];
    const uint item = get_local_id(0);
    const uint row = get_group_id(0);
    const uint chunks = (cols + CHUNK - 1) / CHUNK;
    const uint quads = 8 * chunks;
    input += row * quads;
    float4 squares = 0.0f;
    for (uint quad = item; weight && quad < quads; quad += GROUP) squares += input[quad] * input[quad];
    const float factor = rsqrt(group_sum(sum4(squares), shared) / cols + epsilon);
    for (uint quad = item; floats && quad < quads; quad += GROUP) {
        floats[row * quads + quad] = input[quad] * factor * weight[quad];
    }
    for (uint chunk = get_group_id(1) * GROUP + item; packed && chunk < chunks; chunk += parts * GROUP) {
        global const float8 *own_weight = weight ? (global const float8 *)weight + 4 * chunk : 0;
        pack_chunk((global const float8 *)input + 4 * chunk, own_weight, factor, packed + row * chunks + chunk);
    }
}

// A value of a block's result: `first`, or the sum of two branches that each have a norm.
INLINE float block_result(global const float *first, global const float *second, uint start, uint col,
                          global const float *weights, uint cols, float2 factors) {
    if (!second) return first[start + col];
    return first[start + col] * factors.x * weights[cols + col] +
           second[start + col] * factors.y * weights[2 * cols + col];
}

// Adds a block's normalised result to the residual. Groups: rows by parts of `cols` columns. `weights`
// has those of the result's norm, and then of each branch's. `second` is null without branches.
KERNEL add_norm(global const float *first, global const float *second, global const float *restrict weights,
                float epsilon, float first_epsilon, float second_epsilon, uint cols, uint stride, float scale,
                global float *residual) {
    local float shared[3][GROUP];
    const uint item = get_local_id(0);
    const uint start = get_group_id(0) * stride + get_group_id(1) * cols;
    float2 branch_squares = 0.0f;
    for (uint col = item; second && col < cols; col += GROUP) {
        const float2 values = (float2)(first[start + col], second[start + col]);
        branch_squares += values * values;
    }
    float2 factors;
    factors.x = rsqrt(group_sum(branch_squares.x, shared[0]) / cols + first_epsilon);
    factors.y = rsqrt(group_sum(branch_squares.y, shared[1]) / cols + second_epsilon);
    float squares = 0.0f;
    for (uint col = item; col < cols; col += GROUP) {
        const float value = block_result(first, second, start, col, weights, cols, factors);
        squares += value * value;
    }
    const float factor = rsqrt(group_sum(squares, shared[2]) / cols + epsilon);
    for (uint col = item; col < cols; col += GROUP) {
        const float value = block_result(first, second, start, col, weights, cols, factors);
        residual[start + col] = (residual[start + col] + value * factor * weights[col]) * scale;
    }
}
