// The delta net's convolution.

#define MOST_TAPS 8
// The rows of a span that one work-item convolves: more than a journal and a history hold together.
#define ROWS 32

// One channel of one span. Its rows are the accepted journal entries, and then the tokens.
typedef struct {
    // The slot's last `kept` inputs, oldest first.
    global float *history;
    global float *journal;
    global const float *tokens;
    uint history_stride, journal_stride, token_stride;
    uint kept;
    uint accepted;
    bool has_history;
} Channel;

INLINE float input_at(Channel own, uint row) {
    return row < own.accepted ? own.journal[row * own.journal_stride]
                              : own.tokens[(row - own.accepted) * own.token_stride];
}

// The input `age` rows before `row`, which may be an earlier step's.
INLINE float input_before(Channel own, uint row, uint age) {
    if (age <= row) return input_at(own, row - age);
    return own.has_history ? own.history[(own.kept + row - age) * own.history_stride] : 0.0f;
}

// Work-items: the channels, `a` and `b`, by spans, by runs of ROWS. Only the first run reads the journal
// and the history, and so it is also the one that writes them.
KERNEL convolve(global const uint *restrict table, uint tokens, DeltaNetArgument net, global const float *qkv,
                global const float *a, global const float *b, global const float *restrict taps,
                global float *restrict history, global float *restrict journal, global float *restrict mixed) {
    const uint key_channels = 2 * net.key_heads * net.key_dim;
    const uint channels = key_channels + net.value_heads * net.value_dim;
    const uint channel = get_global_id(0);
    const uint width = channels + 2 * net.value_heads;
    const uint gate = channel - channels;
    const Span span = span_at(table, tokens, get_global_id(1));
    const uint rows = span.accepted + span.tokens;
    const uint first = get_global_id(2) * ROWS;
    if (channel >= width || first >= rows) return;
    const uint heads_before = min(channel, key_channels) / net.key_dim;
    mixed += first_mixed_row(span) * net.mixed_stride + channel + heads_before * (16 * net.runs - net.key_dim);
    const bool is_gate = channel >= channels;
    const Columns columns = !is_gate ? net.qkv : gate < net.value_heads ? net.a : net.b;
    global const float *input =
        !is_gate ? qkv + channel : (gate < net.value_heads ? a : b) + gate % net.value_heads;
    const Channel own = {
        .history = history + span.slot * (net.taps - 1) * channels + channel,
        .journal = journal + span.slot * net.drafts * width + channel,
        .tokens = input + offset_of(columns, span.first_row),
        .history_stride = channels,
        .journal_stride = width,
        .token_stride = columns.stride,
        .kept = net.taps - 1,
        .accepted = span.accepted,
        .has_history = span.start > 0,
    };

    // Both are indexed by age, so that every index is a constant.
    float weight[MOST_TAPS], window[MOST_TAPS];
    const uint ages = is_gate ? 0 : net.taps;
#pragma unroll
    for (uint age = 0; age < MOST_TAPS; age++) {
        weight[age] = age < ages ? taps[(own.kept - age) * channels + channel] : 0.0f;
        window[age] = age > 0 && age < ages ? input_before(own, first, age) : 0.0f;
    }
    for (uint row = first; row < min(rows, first + ROWS); row++) {
        window[0] = input_at(own, row);
        float sum = window[0] * weight[0];
#pragma unroll
        for (uint age = MOST_TAPS - 1; age > 0; age--) {
            sum += window[age] * weight[age];
            window[age] = window[age - 1];
        }
        mixed[row * net.mixed_stride] = is_gate ? window[0] : silu(sum);
    }
    if (first > 0) return;

    // Each entry is read before it is replaced, since at least one row is settled.
    const uint settled = rows - span.drafts;
    for (uint entry = 0; entry + 1 < ages; entry++) {
        own.history[entry * channels] = input_before(own, settled, own.kept - entry);
    }
    for (uint entry = 0; entry < span.drafts; entry++) own.journal[entry * width] = input_at(own, settled + entry);
}
