// Joins the KV splits of one head, with its sink and its gate. Groups: tokens by heads.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"

const MOST_SPLITS = 128u;

struct Arguments {
    first_group: GroupOffset,
    splits: u32,
    heads: u32,
    dim: u32,
    gate: Columns,
    stride: u32,
}

@group(0) @binding(0) var<storage> sums: array<f32>;
@group(0) @binding(1) var<storage> scales: array<vec2f>;
@group(0) @binding(2) var<storage> sinks: array<f32>;
@group(0) @binding(3) var<storage> gate: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

var<workgroup> split_scales: array<vec2f, MOST_SPLITS>;

fn run(group: vec3u, item: u32) {
    let row = group.x;
    let head = group.y;
    let first = (row * args.heads + head) * args.splits;
    for (var split = item; split < args.splits; split += GROUP) {
        split_scales[split] = scales[first + split];
    }
    workgroupBarrier();
    var peak = split_scales[0].x;
    for (var split = 1u; split < args.splits; split++) {
        peak = max(peak, split_scales[split].x);
    }
    var sink_weight = 0.0;
    if is_given(arrayLength(&sinks)) {
        peak = max(peak, sinks[head]);
        sink_weight = exp(sinks[head] - peak);
    }
    let dims = (args.dim + 3u) & ~3u;
    for (var col = item; col < args.dim; col += GROUP) {
        var weight = sink_weight;
        var sum = 0.0;
        for (var split = 0u; split < args.splits; split++) {
            let rescale = exp(split_scales[split].x - peak);
            weight += rescale * split_scales[split].y;
            sum += rescale * sums[(first + split) * dims + col];
        }
        if is_given(arrayLength(&gate)) {
            sum *= sigmoid(gate[offset_of(args.gate, row) + head * args.dim + col]);
        }
        output[row * args.stride + head * args.dim + col] = sum / weight;
    }
}
