// Reorders each row's columns. Work-items: columns by rows.
# include "lib/common.wgsl"

struct Arguments {
    first_group: GroupOffset,
    width: u32,
    stride: u32,
}

@group(0) @binding(0) var<storage> input: array<u32>;
@group(0) @binding(1) var<storage> order: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<u32>;

fn run(group: vec3u, item: u32) {
    let col = group.x * GROUP + item;
    if col < args.width {
        output[group.y * args.stride + col] = input[group.y * args.stride + order[col]];
    }
}
