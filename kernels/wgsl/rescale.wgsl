// The mean of a row's parts, scaled and shifted. Work-items: output columns by rows.
# include "lib/common.wgsl"

struct Arguments {
    first_group: GroupOffset,
    input_stride: u32,
    parts: u32,
    width: u32,
    output_stride: u32,
}

@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage> weight: array<f32>;
@group(0) @binding(2) var<storage> bias: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

fn run(group: vec3u, item: u32) {
    let col = group.x * GROUP + item;
    if col >= args.width {
        return;
    }
    var sum = 0.0;
    for (var part = 0u; part < args.parts; part++) {
        sum += input[group.y * args.input_stride + part * args.width + col];
    }
    var value = sum / f32(args.parts) * weight[col];
    if is_given(arrayLength(&bias)) {
        value += bias[col];
    }
    output[group.y * args.output_stride + col] = value;
}
