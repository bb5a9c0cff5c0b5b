// Bounds each value in place, or else caps it softly. Work-items: columns by rows.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"

struct Arguments {
    first_group: GroupOffset,
    cap: f32,
    width: u32,
    stride: u32,
}

// Each column's low bound, and then each one's high bound.
@group(0) @binding(0) var<storage> bounds: array<f32>;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;

fn run(group: vec3u, item: u32) {
    let col = group.x * GROUP + item;
    let place = group.y * args.stride + col;
    if col >= args.width || is_nan(values[place]) {
        return;
    }
    if is_given(arrayLength(&bounds)) {
        values[place] = min(max(values[place], bounds[col]), bounds[args.width + col]);
    } else {
        values[place] = args.cap * safe_tanh(values[place] / args.cap);
    }
}
