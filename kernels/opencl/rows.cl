// The kernels that make, move and prepare rows.

// One work-item for each chunk of each token.
KERNEL embed(global const uchar *weights, Shard shard, global const uint *table, uint cols,
             global float *output) {
    const uint index = get_global_id(0), row = get_global_id(1), id = token_at(table, row)->id;
    const uint strip = id / STRIP - 2 * shard.first_band;
    if (index >= shard.chunks || strip >= 2 * shard.bands) return;
    weights += strip * shard.strip_bytes;
    const Chunk chunk = decode(shard.format, shard, load_chunk(shard.format, shard, weights, id % STRIP, index));
    // A row's padding must stay zero, whatever the codes there are.
    const int16 col = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const int left = cols - index * CHUNK;
    global float16 *runs = (global float16 *)output + 2 * (row * shard.chunks + index);
    runs[0] = select((float16)(0.0f), scaled(shard.format, chunk.low, chunk.low_affine), col < left);
    runs[1] =
        select((float16)(0.0f), scaled(shard.format, chunk.high, chunk.high_affine), col + 16 < left);
}

// One work-item for each quad of each pick. The picked rows are listed from the word `picks` on.
KERNEL gather(global const float4 *input, global const uint *table, uint picks, uint quads,
              global float4 *output) {
    const uint quad = get_global_id(0), pick = get_global_id(1);
    if (quad < quads) output[pick * quads + quad] = input[table[picks + pick] * quads + quad];
}

// One group for each row.
KERNEL normalise(global const float4 *restrict input, global const float4 *restrict weight,
                 float epsilon, uint cols, uint quads, global float4 *restrict output) {
    local float shared[GROUP];
    input += get_group_id(0) * quads;
    output += get_group_id(0) * quads;
    float4 squares = 0.0f;
    for (uint quad = get_local_id(0); quad < quads; quad += GROUP) squares += input[quad] * input[quad];
    const float factor = rsqrt(group_sum(sum4(squares), shared) / cols + epsilon);
    for (uint quad = get_local_id(0); quad < quads; quad += GROUP) {
        output[quad] = input[quad] * factor * weight[quad];
    }
}

// One work-item for each chunk. Its own scale keeps activations of any size in half's range.
KERNEL narrow(global const float8 *input, uint chunks, global NarrowChunk *output) {
    const uint index = get_global_id(0);
    if (index >= chunks) return;
    input += 4 * index;
    const float8 peaks = max(max(fabs(input[0]), fabs(input[1])), max(fabs(input[2]), fabs(input[3])));
    const float4 four = max(peaks.lo, peaks.hi);
    const float scale = max(max(max(four.x, four.y), max(four.z, four.w)), FLT_MIN);
    for (uint i = 0; i < 4; i++) vstorea_half8(input[i] / scale, i, (global half *)output[index].values);
    output[index].scale = scale;
}
