// Copies the rows of the previous step that each span names. Work-items: quads by tokens.
# include "lib/common.wgsl"
# include "lib/step.wgsl"

struct Arguments {
    first_group: GroupOffset,
    quads: u32,
}

@group(0) @binding(0) var<storage> input: array<vec4u>;
@group(0) @binding(1) var<storage> table: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4u>;

fn run(group: vec3u, item: u32) {
    let quad = group.x * GROUP + item;
    if quad < args.quads {
        let span = span_of(group.y);
        let row = span.previous_row + group.y - span.first_row;
        output[group.y * args.quads + quad] = input[row * args.quads + quad];
    }
}
