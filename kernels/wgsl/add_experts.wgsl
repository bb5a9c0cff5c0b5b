// The weighted sum of a token's experts. Work-items: quads by tokens.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"

struct Arguments {
    first_group: GroupOffset,
    top_k: u32,
    // Where the shared expert's score is among the logits.
    score: Columns,
    quads: u32,
    // Whether the output is the residual.
    adds: u32,
}

@group(0) @binding(0) var<storage> routed: array<vec4f>;
@group(0) @binding(1) var<storage> routing_weights: array<f32>;
@group(0) @binding(2) var<storage> shared_expert: array<vec4f>;
@group(0) @binding(3) var<storage> logits: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<vec4f>;

fn run(group: vec3u, item: u32) {
    let quad = group.x * GROUP + item;
    let row = group.y;
    if quad >= args.quads {
        return;
    }
    let place = row * args.quads + quad;
    var sum = select(vec4f(), output[place], args.adds != 0u);
    if is_given(4u * arrayLength(&shared_expert)) {
        sum += sigmoid(logits[offset_of(args.score, row)]) * shared_expert[place];
    }
    // Each turn has eight reads under way together.
    let end = (row + 1u) * args.top_k;
    for (var first = row * args.top_k; first < end; first += 8u) {
# for turn in range(8)
        let pair{{ turn }} = min(first + {{ turn }}u, end - 1u);
        let result{{ turn }} = routing_weights[pair{{ turn }}] * routed[pair{{ turn }} * args.quads + quad];
        sum += select(vec4f(), result{{ turn }}, first + {{ turn }}u < end);
# endfor
    }
    output[place] = sum;
}
