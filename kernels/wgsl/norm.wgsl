// An RMS norm or a layer norm. One group for each row.
# include "lib/common.wgsl"
# include "lib/reduce.wgsl"

struct Arguments {
    first_group: GroupOffset,
    stride: u32,
    width: u32,
    centred: u32,
    epsilon: f32,
    output: Columns,
}

@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage> weight: array<f32>;
@group(0) @binding(2) var<storage> bias: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

fn run(group: vec3u, item: u32) {
    let start = group.x * args.stride;
    var mean = 0.0;
    if args.centred != 0u {
        for (var col = item; col < args.width; col += GROUP) {
            mean += input[start + col];
        }
        mean = group_sum(mean, item) / f32(args.width);
    }
    var squares = 0.0;
    for (var col = item; col < args.width; col += GROUP) {
        let value = input[start + col] - mean;
        squares += value * value;
    }
    let factor = rms_factor(squares, args.width, args.epsilon, item);
    for (var col = item; col < args.width; col += GROUP) {
        var value = (input[start + col] - mean) * factor * weight[col];
        if is_given(arrayLength(&bias)) {
            value += bias[col];
        }
        output[offset_of(args.output, group.x) + col] = value;
    }
}
