// Joins the KV splits that attention.cl leaves of one head, with its sink and its gate.

// Groups: tokens by heads. `sinks` and `gate` are null where there are none.
KERNEL merge_splits(global const float *restrict sums, global const float2 *restrict scales, uint splits,
                    uint heads, uint dim, global const float *restrict sinks, global const float *restrict gate,
                    Columns gate_columns, global float *restrict output, uint stride) {
    const uint row = get_group_id(0);
    const uint head = get_group_id(1);
    const uint first = (row * heads + head) * splits;
    const uint dims = (dim + 3) & ~3u;
    for (uint i = get_local_id(0); i < dim; i += GROUP) {
        float peak = sinks ? max(sinks[head], LOWEST) : LOWEST;
        for (uint split = first; split < first + splits; split++) peak = max(peak, scales[split].x);
        float weight = sinks ? exp(sinks[head] - peak) : 0.0f;
        float sum = 0.0f;
        for (uint split = first; split < first + splits; split++) {
            const float rescale = exp(scales[split].x - peak);
            weight += rescale * scales[split].y;
            sum += rescale * sums[split * dims + i];
        }
        if (gate) sum *= sigmoid(gate[offset_of(gate_columns, row) + head * dim + i]);
        output[row * stride + head * dim + i] = sum / weight;
    }
}
