// Lays each logits request's `parts` rows side by side. Work-items: columns, by parts, by requests.
# include "lib/common.wgsl"
# include "lib/step.wgsl"

struct Arguments {
    first_group: GroupOffset,
    input_stride: u32,
    requests: u32,
    width: u32,
    parts: u32,
    output_stride: u32,
}

@group(0) @binding(0) var<storage> input: array<u32>;
@group(0) @binding(1) var<storage> table: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<u32>;

fn run(group: vec3u, item: u32) {
    let col = group.x * GROUP + item;
    if col < args.width {
        let request = request_at(args.requests, group.z);
        let row = request.end - request.left * args.parts + group.y;
        output[group.z * args.output_stride + group.y * args.width + col] = input[row * args.input_stride + col];
    }
}
