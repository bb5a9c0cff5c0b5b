// The delta net's convolution. Work-items: the channels, `a` and `b`, by spans, by runs of ROWS.
//
// A span's rows of `mixed` are those of its accepted journal entries, and then its tokens'. Only the
// first run reads the journal and the history, and so it is also the one that writes them.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"
# include "lib/step.wgsl"
# include "lib/delta_net.wgsl"

const ROWS = 32u;
const MOST_TAPS = 8u;

struct Arguments {
    first_group: GroupOffset,
    tokens: u32,
    net: DeltaNetArgument,
}

@group(0) @binding(0) var<storage> table: array<u32>;
@group(0) @binding(1) var<storage> qkv: array<f32>;
@group(0) @binding(2) var<storage> a: array<f32>;
@group(0) @binding(3) var<storage> b: array<f32>;
@group(0) @binding(4) var<storage> taps: array<f32>;
// Each slot's last `taps - 1` inputs, oldest first.
@group(0) @binding(5) var<storage, read_write> history: array<f32>;
@group(0) @binding(6) var<storage, read_write> journal: array<f32>;
@group(0) @binding(7) var<storage, read_write> mixed: array<f32>;

fn channels() -> u32 {
    return 2u * args.net.key_heads * args.net.key_dim + args.net.value_heads * args.net.value_dim;
}

fn journal_place(span: Span, entry: u32, channel: u32) -> u32 {
    return (span.slot * args.net.drafts + entry) * (channels() + 2u * args.net.value_heads) + channel;
}

fn history_place(span: Span, entry: u32, channel: u32) -> u32 {
    return (span.slot * (args.net.taps - 1u) + entry) * channels() + channel;
}

fn input_at(span: Span, row: u32, channel: u32) -> f32 {
    if row < span.accepted {
        return journal[journal_place(span, row, channel)];
    }
    let token = span.first_row + row - span.accepted;
    if channel < channels() {
        return qkv[offset_of(args.net.qkv, token) + channel];
    }
    let head = channel - channels();
    if head < args.net.value_heads {
        return a[offset_of(args.net.a, token) + head];
    }
    return b[offset_of(args.net.b, token) + head - args.net.value_heads];
}

// The input `age` rows before `row`, which may be an earlier step's.
fn input_before(span: Span, row: u32, age: u32, channel: u32) -> f32 {
    if age <= row {
        return input_at(span, row - age, channel);
    }
    if span.start == 0u {
        return 0.0;
    }
    return history[history_place(span, args.net.taps - 1u + row - age, channel)];
}

fn run(group: vec3u, item: u32) {
    let net = args.net;
    let channel = group.x * GROUP + item;
    let span = span_at(args.tokens, group.y);
    let rows = span.accepted + span.tokens;
    let first = group.z * ROWS;
    if channel >= channels() + 2u * net.value_heads || first >= rows {
        return;
    }
    let is_gate = channel >= channels();
    let ages = select(net.taps, 0u, is_gate);
    let heads_before = min(channel / net.key_dim, 2u * net.key_heads);
    let col = channel + heads_before * (16u * net.runs - net.key_dim);

    // Both are indexed by age, so that every index is a constant.
    var weights: array<f32, MOST_TAPS>;
    var window: array<f32, MOST_TAPS>;
# for age in range(8)
    if {{ age }}u < ages {
        weights[{{ age }}] = taps[(net.taps - {{ age + 1 }}u) * channels() + channel];
#   if age > 0
        window[{{ age }}] = input_before(span, first, {{ age }}u, channel);
#   endif
    }
# endfor
    for (var row = first; row < min(rows, first + ROWS); row++) {
        window[0] = input_at(span, row, channel);
        var sum = window[0] * weights[0];
# for age in range(7, 0, -1)
        sum += window[{{ age }}] * weights[{{ age }}];
        window[{{ age }}] = window[{{ age - 1 }}];
# endfor
        let mixed_row = span.first_row + span.accepted_before + row;
        mixed[mixed_row * net.mixed_stride + col] = select(silu(sum), window[0], is_gate);
    }
    if first > 0u {
        return;
    }

    // Each entry is read before it is replaced, since at least one row is settled.
    let settled = rows - span.drafts;
    for (var entry = 0u; entry + 1u < ages; entry++) {
        history[history_place(span, entry, channel)] = input_before(span, settled, ages - 1u - entry, channel);
    }
    for (var entry = 0u; entry < span.drafts; entry++) {
        journal[journal_place(span, entry, channel)] = input_at(span, settled + entry, channel);
    }
}
