// Adds a block's normalised result to the residual. Groups: rows by parts of `width` columns.
# include "lib/common.wgsl"
# include "lib/reduce.wgsl"

struct Arguments {
    first_group: GroupOffset,
    epsilon: f32,
    first_epsilon: f32,
    second_epsilon: f32,
    width: u32,
    stride: u32,
    scale: f32,
}

// The result, or its two branches.
@group(0) @binding(0) var<storage> first: array<f32>;
@group(0) @binding(1) var<storage> second: array<f32>;
// Those of the result's norm, and then of each branch's.
@group(0) @binding(2) var<storage> weights: array<f32>;
@group(0) @binding(3) var<storage, read_write> residual: array<f32>;

fn has_branches() -> bool {
    return is_given(arrayLength(&second));
}

fn result(start: u32, col: u32, factors: vec2f) -> f32 {
    if !has_branches() {
        return first[start + col];
    }
    let own_weights = vec2(weights[args.width + col], weights[2u * args.width + col]);
    return dot(vec2(first[start + col], second[start + col]) * factors, own_weights);
}

fn run(group: vec3u, item: u32) {
    let start = group.x * args.stride + group.y * args.width;
    var factors: vec2f;
    if has_branches() {
        var squares: vec2f;
        for (var col = item; col < args.width; col += GROUP) {
            let values = vec2(first[start + col], second[start + col]);
            squares += values * values;
        }
        factors.x = rms_factor(squares.x, args.width, args.first_epsilon, item);
        factors.y = rms_factor(squares.y, args.width, args.second_epsilon, item);
    }
    var squares = 0.0;
    for (var col = item; col < args.width; col += GROUP) {
        let value = result(start, col, factors);
        squares += value * value;
    }
    let factor = rms_factor(squares, args.width, args.epsilon, item);
    for (var col = item; col < args.width; col += GROUP) {
        let added = result(start, col, factors) * factor * weights[col];
        residual[start + col] = (residual[start + col] + added) * args.scale;
    }
}
