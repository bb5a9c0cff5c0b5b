// The delta net's gated norm, in place. Groups: value heads by tokens.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"
# include "lib/reduce.wgsl"
# include "lib/delta_net.wgsl"

struct Arguments {
    first_group: GroupOffset,
    net: DeltaNetArgument,
    epsilon: f32,
    stride: u32,
}

@group(0) @binding(0) var<storage> z: array<f32>;
@group(0) @binding(1) var<storage> weight: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

fn run(group: vec3u, item: u32) {
    let width = args.net.value_dim;
    let start = group.y * args.stride + group.x * width;
    let gates = offset_of(args.net.z, group.y) + group.x * width;
    // A head has at most four values for each work-item, and all are read before the sum is waited for.
    var values: vec4f;
    var gains: vec4f;
# for own in range(4)
    let col{{ own }} = item + {{ own }}u * GROUP;
    if col{{ own }} < width {
        values[{{ own }}] = output[start + col{{ own }}];
        gains[{{ own }}] = weight[col{{ own }}] * silu(z[gates + col{{ own }}]);
    }
# endfor
    values *= gains * rms_factor(dot(values, values), width, args.epsilon, item);
# for own in range(4)
    if col{{ own }} < width {
        output[start + col{{ own }}] = values[{{ own }}];
    }
# endfor
}
