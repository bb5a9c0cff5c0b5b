// The kernels that make and move rows.

// One work-item for each chunk of each token.
KERNEL embed(global const uchar *weights, Shard shard, global const uint *table, uint cols,
             global float *output) {
    const uint index = get_global_id(0);
    const uint row = get_global_id(1);
    const uint id = token_at(table, row)->id;
    const uint panel = id / PANEL_ROWS - 2 * shard.first_row_block;
    if (index >= shard.chunks || panel >= 2 * shard.row_blocks) return;
    weights += panel * shard.panel_bytes;
    const Packed packed = load_chunk(shard.format, shard, weights, id % PANEL_ROWS, index);
    const Chunk chunk = decode(shard.format, shard, packed);
    // A row's padding must stay zero, whatever the codes there are.
    const int16 col = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const int left = cols - index * CHUNK;
    global float16 *runs = (global float16 *)output + 2 * (row * shard.chunks + index);
    runs[0] = select((float16)(0.0f), scaled(shard.format, chunk.low, chunk.low_affine), col < left);
    runs[1] =
        select((float16)(0.0f), scaled(shard.format, chunk.high, chunk.high_affine), col + 16 < left);
}

// Work-items: an input row's columns, by the input rows of one logit row, by logit rows.
KERNEL gather_logit_rows(global const float *restrict input, uint input_stride,
                         global const uint *restrict table, uint requests, uint cols, uint members,
                         global float *restrict output, uint stride) {
    const uint col = get_global_id(0);
    const uint member = get_global_id(1);
    const uint index = get_global_id(2);
    const LogitsRequest request = request_at(table, requests, index);
    const uint row = request.end - request.left * members + member;
    if (col < cols) output[index * stride + member * cols + col] = input[row * input_stride + col];
}

// One work-item for each quad of each token.
KERNEL gather_previous(global const float4 *restrict input, global const uint *restrict table, uint quads,
                       global float4 *restrict output) {
    const uint quad = get_global_id(0);
    const uint row = get_global_id(1);
    const Span span = span_of(table, row);
    const uint source = span.previous_row + row - span.first_row;
    if (quad < quads) output[row * quads + quad] = input[source * quads + quad];
}

// One work-item for each column of each row.
KERNEL permute(global const float *restrict input, global const uint *restrict order, uint cols,
               uint stride, global float *restrict output) {
    const uint col = get_global_id(0);
    const uint start = get_global_id(1) * stride;
    if (col < cols) output[start + col] = input[start + order[col]];
}
