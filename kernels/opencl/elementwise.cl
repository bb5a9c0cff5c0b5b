// The ops whose work-items each make one value: columns by rows.

// The mean of a row's parts, scaled and shifted. `bias` is null where there is none.
KERNEL rescale(global const float *input, uint input_stride, uint parts, global const float *restrict weight,
               global const float *restrict bias, uint cols, global float *output, uint stride) {
    const uint col = get_global_id(0);
    const uint row = get_global_id(1);
    if (col >= cols) return;
    float sum = 0.0f;
    for (uint part = 0; part < parts; part++) sum += input[row * input_stride + part * cols + col];
    output[row * stride + col] = sum / parts * weight[col] + (bias ? bias[col] : 0.0f);
}

// Clamps in place. `bounds` has each column's low bound and then each one's high bound, or is null for a
// soft cap.
KERNEL bound(global const float *restrict bounds, float cap, uint cols, global float *restrict values,
             uint stride) {
    const uint col = get_global_id(0);
    const uint place = get_global_id(1) * stride + col;
    // A NaN must stay, so that a draw can report it.
    if (col >= cols || isnan(values[place])) return;
    values[place] = bounds ? fmin(fmax(values[place], bounds[col]), bounds[cols + col])
                           : cap * tanh(values[place] / cap);
}

// A GELU gate whose two inputs come from different ops.
KERNEL geglu(global const float *gate, Columns gate_columns, global const float *up, Columns up_columns,
             uint cols, global float *output, uint stride) {
    const uint col = get_global_id(0);
    const uint row = get_global_id(1);
    if (col >= cols) return;
    output[row * stride + col] =
        gelu_tanh(gate[offset_of(gate_columns, row) + col]) * up[offset_of(up_columns, row) + col];
}
