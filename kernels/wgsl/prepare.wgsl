// Normalises rows if there is a `weight`, and writes them to `floats`, to `packed` in a GEMM's form, or
// to both. Groups: rows by parts of a row.
# include "lib/common.wgsl"
# include "lib/numbers.wgsl"
# include "lib/reduce.wgsl"

struct Arguments {
    first_group: GroupOffset,
    epsilon: f32,
    width: u32,
    parts: u32,
}

@group(0) @binding(0) var<storage> input: array<vec4f>;
@group(0) @binding(1) var<storage> weight: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> floats: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> packed: array<vec4u>;

fn has_norm() -> bool {
    return is_given(4u * arrayLength(&weight));
}

// A quad of a row, but for the norm's factor.
fn weighted(start: u32, quad: u32) -> vec4f {
    if has_norm() {
        return input[start + quad] * weight[quad];
    }
    return input[start + quad];
}

# if input == "int8_chunks"
fn pack_chunk(start: u32, chunk: u32, factor: f32) {
    var peak = 0u;
#   for four in range(8)
    let values{{ four }} = weighted(start, 8u * chunk + {{ four }}u);
    peak = max(peak, peak_bits(values{{ four }}));
#   endfor
    let scale = bitcast<f32>(peak) / 127.0;
    let inverse = 1.0 / max(scale, 1e-36);
    var bytes: array<vec4u, 2>;
    var sums: vec2i;
#   for four in range(8)
    bytes[{{ four // 4 }}][{{ four % 4 }}] = encode_int8(values{{ four }} * inverse);
    sums[{{ four // 4 }}] += dot4I8Packed(bytes[{{ four // 4 }}][{{ four % 4 }}], EACH_BYTE);
#   endfor
    let place = 3u * (start / 8u + chunk);
    packed[place] = bytes[0];
    packed[place + 1u] = bytes[1];
    packed[place + 2u] = bitcast<vec4u>(scale * factor * vec4(1.0, vec2f(sums), f32(sums.x + sums.y)));
}
# elif input == "half_rows"
// The row's largest value becomes 2^14, so nothing overflows and few values lose precision.
fn pack_row(row: u32, quads: u32, factor: f32, item: u32) {
    let start = row * quads;
    var own_peak = 0u;
    for (var quad = item; quad < quads; quad += GROUP) {
        own_peak = max(own_peak, peak_bits(weighted(start, quad)));
    }
    let scale = bitcast<f32>(group_max(own_peak, item)) / 16384.0;
    let inverse = 1.0 / max(scale, 1e-36);
    let runs = quads / 2u;
    let place = row * (runs + 4u);
    for (var run = item; run < runs; run += GROUP) {
        let low = weighted(start, 2u * run) * inverse;
        let high = weighted(start, 2u * run + 1u) * inverse;
        packed[place + run] =
            vec4(pack2x16float(low.xz), pack2x16float(low.yw), pack2x16float(high.xz), pack2x16float(high.yw));
    }
    if item == 0u {
        packed[place + runs] = vec4(bitcast<u32>(scale * factor));
    }
}
# endif

fn run(group: vec3u, item: u32) {
    let chunks = (args.width + CHUNK - 1u) / CHUNK;
    let quads = 8u * chunks;
    let start = group.x * quads;
    var factor = 1.0;
    if has_norm() {
        var squares = 0.0;
        // Each turn has eight reads under way together.
        for (var first = item; first < quads; first += 8u * GROUP) {
# for turn in range(8)
            let quad{{ turn }} = first + {{ turn }}u * GROUP;
            let values{{ turn }} = input[start + min(quad{{ turn }}, quads - 1u)];
            squares += select(0.0, dot(values{{ turn }}, values{{ turn }}), quad{{ turn }} < quads);
# endfor
        }
        factor = rms_factor(squares, args.width, args.epsilon, item);
    }
    if is_given(4u * arrayLength(&floats)) {
        for (var quad = item; quad < quads; quad += GROUP) {
            floats[start + quad] = weighted(start, quad) * factor;
        }
    }
# if input == "int8_chunks"
    for (var chunk = group.y * GROUP + item; chunk < chunks; chunk += args.parts * GROUP) {
        pack_chunk(start, chunk, factor);
    }
# elif input == "half_rows"
    pack_row(group.x, quads, factor, item);
# endif
}
