// The gated delta net after its convolution: the recurrence with its state in registers, and a gated norm.

#define LENGTH_EPSILON 1e-6f

// Groups: runs of a head's values, by value heads, by spans. A work-item keeps 16 entries of one
// value's row of the state. The output is found from the state before its update, so one exchange
// of sums serves a token.
KERNEL recur(global const uint *restrict table, uint tokens, DeltaNetArgument net,
             global const float *restrict mixed, global const float *restrict decay,
             global const float *restrict dt_bias, global float4 *restrict states,
             global float *restrict output, uint stride) {
    // Tokens use the two halves in turn, which saves a barrier.
    local float2 partial_reads[2][GROUP];
    local float4 lengths[2][16];
    const uint item = get_local_id(0);
    const uint head = get_group_id(1);
    const uint width = GROUP / net.runs;
    const uint run = item / width;
    const uint lane = item % width;
    const uint col = get_group_id(0) * width + lane;
    const Span span = span_at(table, tokens, get_group_id(2));
    const uint query_run = head / net.key_run % net.key_heads * net.runs + run;
    const uint key_run = query_run + net.key_heads * net.runs;
    const uint value = 32 * net.key_heads * net.runs + head * net.value_dim + min(col, net.value_dim - 1);

    states += ((span.slot * net.value_heads + head) * get_num_groups(0) + get_group_id(0)) * 4 * GROUP + item;
    float16 state = 0.0f;
    if (span.start > 0) state = (float16)(states[0], states[GROUP], states[2 * GROUP], states[3 * GROUP]);

    const uint gates = 32 * net.key_heads * net.runs + net.value_heads * net.value_dim + head;
    const uint rows = span.accepted + span.tokens;
    for (uint row = 0; row < rows; row++) {
        global const float *inputs = mixed + (first_mixed_row(span) + row) * net.mixed_stride;
        const float16 query = ((global const float16 *)inputs)[query_run];
        const float16 key = ((global const float16 *)inputs)[key_run];
        const float dt = inputs[gates] + dt_bias[head];
        const float target = inputs[value];
        const float kept = exp(decay[head] * (max(dt, 0.0f) + log1p(exp(-fabs(dt)))));
        const float beta = sigmoid(inputs[gates + net.value_heads]);
        partial_reads[row % 2][item] = (float2)(sum16(state * key), sum16(state * query));
        if (lane == 0) {
            lengths[row % 2][run] = (float4)(sum16(key * key), sum16(query * query), sum16(key * query), 0.0f);
        }
        SYNC();
        float2 reads = 0.0f;
        float4 products = 0.0f;
        for (uint other = 0; other < net.runs; other++) {
            reads += partial_reads[row % 2][other * width + lane];
            products += lengths[row % 2][other];
        }
        const float key_unit = rsqrt(products.x + LENGTH_EPSILON);
        const float query_unit = rsqrt((products.y + LENGTH_EPSILON) * net.key_dim);
        const float correction = beta * (target - kept * reads.x * key_unit) * key_unit;
        state = state * kept + key * correction;
        if (run == 0 && col < net.value_dim && row >= span.accepted) {
            output[(span.first_row + row - span.accepted) * stride + head * net.value_dim + col] =
                (kept * reads.y + correction * products.z) * query_unit;
        }
        if (row + 1 + span.drafts == rows) {
            states[0] = state.lo.lo, states[GROUP] = state.lo.hi;
            states[2 * GROUP] = state.hi.lo, states[3 * GROUP] = state.hi.hi;
        }
    }
}

// Groups: value heads by tokens. It works in place.
KERNEL gated_norm(DeltaNetArgument net, global const float *restrict z, global const float *restrict weight,
                  float epsilon, global float *restrict output, uint stride) {
    local float shared[GROUP];
    const uint item = get_local_id(0);
    const uint start = get_group_id(0) * net.value_dim;
    const uint row = get_group_id(1);
    output += row * stride + start;
    z += offset_of(net.z, row) + start;
    float squares = 0.0f;
    for (uint i = item; i < net.value_dim; i += GROUP) squares += output[i] * output[i];
    const float factor = rsqrt(group_sum(squares, shared) / net.value_dim + epsilon);
    for (uint i = item; i < net.value_dim; i += GROUP) output[i] *= factor * weight[i] * silu(z[i]);
}
