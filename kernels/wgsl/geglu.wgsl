// A GELU gate whose two inputs come from different ops. Work-items: columns by rows.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"

struct Arguments {
    first_group: GroupOffset,
    gate: Columns,
    up: Columns,
    width: u32,
    stride: u32,
}

@group(0) @binding(0) var<storage> gate: array<f32>;
@group(0) @binding(1) var<storage> up: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

fn run(group: vec3u, item: u32) {
    let col = group.x * GROUP + item;
    let row = group.y;
    if col < args.width {
        let opening = gelu_tanh(gate[offset_of(args.gate, row) + col]);
        output[row * args.stride + col] = opening * up[offset_of(args.up, row) + col];
    }
}
