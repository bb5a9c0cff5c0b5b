// Normalises and rotates one head, and puts it in the cache or, scaled, in `queries`. Groups: tokens,
// by a KV head's queries, key and value, by KV heads. A work-item stores one quad.
# include "lib/common.wgsl"
# include "lib/numbers.wgsl"
# include "lib/reduce.wgsl"
# include "lib/step.wgsl"
# include "lib/heads.wgsl"

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

struct AppendArgument {
    query: Columns,
    key: Columns,
    value: Columns,
    // Negative where there is no norm.
    query_epsilon: f32,
    key_epsilon: f32,
    value_epsilon: f32,
    pairs: u32,
    amplitude: f32,
    scale: f32,
    growth_beta: f32,
    growth_period: u32,
}

struct Arguments {
    first_group: GroupOffset,
    heads: HeadsArgument,
    append: AppendArgument,
}

@group(0) @binding(0) var<storage> table: array<u32>;
@group(0) @binding(1) var<storage> query: array<f32>;
@group(0) @binding(2) var<storage> key: array<f32>;
@group(0) @binding(3) var<storage> value: array<f32>;
// The weights of the three norms, and then each pair's frequency and axis.
@group(0) @binding(4) var<storage> constants: array<f32>;
@group(0) @binding(5) var<storage, read_write> queries: array<vec4f>;
// Positions share words, and WGSL stores nothing smaller.
@group(0) @binding(6) var<storage, read_write> keys: array<atomic<u32>>;
@group(0) @binding(7) var<storage, read_write> values: array<atomic<u32>>;

var<workgroup> head: array<f32, 4u * QUADS>;

fn head_quad(quad: u32) -> vec4f {
    return vec4(head[4u * quad], head[4u * quad + 1u], head[4u * quad + 2u], head[4u * quad + 3u]);
}

// A GPU's sine and cosine are only good near zero, so whole turns are first taken away: in fixed point,
// where they overflow, with 1 / 2π to 56 bits.
fn cosine_and_sine(angle: f32) -> vec2f {
    let whole = floor(abs(angle));
    let turns = u32(whole) * 0x28be60dbu + u32(whole * 0.5764316);
    let reduced = sign(angle) * (f32(bitcast<i32>(turns)) * 1.4629180793e-9 + (abs(angle) - whole));
    return vec2(cos(reduced), sin(reduced));
}

// A device's division may be 2.5 ulp off, which would move ties to the wrong code. The error is found
// from the mantissas, since a compiler may rewrite any arithmetic on floats. `y` is positive.
fn divide(x: vec4f, y: f32) -> vec4f {
    let quotient = bitcast<vec4u>(x / y);
    let dividend = bitcast<vec4u>(x);
    let divisor = bitcast<vec4u>(vec4(y));
    let shift = exponent(dividend) + 150u - exponent(divisor) - exponent(quotient);
    // Both terms overflow alike, and what is left is small.
    let remainder = (mantissa(dividend) << (shift & vec4(31u))) - mantissa(quotient) * mantissa(divisor);
    let ulps = vec4i(round(vec4f(bitcast<vec4i>(remainder)) / vec4f(mantissa(divisor))));
    let is_normal = min(exponent(dividend), exponent(quotient)) > vec4u();
    return bitcast<vec4f>(select(quotient, quotient + bitcast<vec4u>(ulps), is_normal));
}

fn exponent(bits: vec4u) -> vec4u {
    return (bits >> vec4(23u)) & vec4(0xffu);
}

fn mantissa(bits: vec4u) -> vec4u {
    return (bits & vec4(0x7fffffu)) | vec4(0x800000u);
}

# for cache, format in caches
fn store_in_{{ cache }}(byte: u32, size: u32, bits: u32) {
    if size == 4u {
        atomicStore(&{{ cache }}[byte / 4u], bits);
        return;
    }
    let shift = 8u * (byte % 4u);
    atomicAnd(&{{ cache }}[byte / 4u], ~(((1u << (8u * size)) - 1u) << shift));
    atomicOr(&{{ cache }}[byte / 4u], bits << shift);
}

// Stores a quad of `head`, and its group's scale if it is the first.
fn append_to_{{ cache }}(block: u32, position: u32, quad: u32) {
    let start = block * args.heads.{{ cache }}.block_bytes;
    let place = {{ cache }}_place(position, quad);
#   if format == "bf16"
    let words = encode_bf16(head_quad(quad));
    store_in_{{ cache }}(start + 8u * place, 4u, words.x);
    store_in_{{ cache }}(start + 8u * place + 4u, 4u, words.y);
#   else
    let group = quad / {{ cache | upper }}_GROUP;
    let first = group * {{ cache | upper }}_GROUP;
    var peak = 0u;
    for (var other = first; other < min(first + {{ cache | upper }}_GROUP, QUADS); other++) {
        peak = max(peak, peak_bits(head_quad(other)));
    }
    let exact = divide(vec4(bitcast<f32>(peak)), {{ {"int8": 127, "fp8": 448, "nvfp4": 6}[format] }}.0).x;
#     if format == "nvfp4"
    let scale_size = 1u;
    let scale_code = encode_e4m3(exact);
    let scale = decode_e4m3(scale_code).x;
#     else
    let scale_size = 2u;
    let scale_code = encode_f16(exact);
    let scale = unpack2x16float(scale_code).x;
#     endif
    if quad == first {
        let scales = start + args.heads.{{ cache }}.scales;
        store_in_{{ cache }}(scales + scale_size * (group * PAGE + position), scale_size, scale_code);
    }
    var levels: vec4f;
    if scale > 0.0 {
        levels = divide(head_quad(quad), scale);
    }
#     if format == "int8"
    store_in_{{ cache }}(start + 4u * place, 4u, encode_int8(levels));
#     else
#       set bits, encode = (8, "encode_e4m3") if format == "fp8" else (4, "encode_e2m1")
    var codes = 0u;
#       for col in range(4)
    codes |= {{ encode }}(levels[{{ col }}]) << {{ bits * col }}u;
#       endfor
    store_in_{{ cache }}(start + {{ bits // 2 }}u * place, {{ bits // 2 }}u, codes);
#     endif
#   endif
}

# endfor
// Column `col` of a row's queries, keys or values.
fn source(kind: u32, row: u32, col: u32) -> f32 {
    if kind == QUERY {
        return query[offset_of(args.append.query, row) + col];
    }
    if kind == KEY {
        return key[offset_of(args.append.key, row) + col];
    }
    return value[offset_of(args.append.value, row) + col];
}

fn run(group: vec3u, item: u32) {
    let heads = args.heads;
    let append = args.append;
    let row = group.x;
    let kind = max(group.y + 1u, heads.gqa_ratio) - heads.gqa_ratio;
    let kv_head = heads.first_kv_head + group.z;
    let index = select(kv_head, kv_head * heads.gqa_ratio + group.y, kind == QUERY);
    let span = span_of(row);
    let position = span.start + row - span.first_row;

    var squares = 0.0;
    for (var col = item; col < 4u * QUADS; col += GROUP) {
        var element = 0.0;
        if col < heads.dim {
            element = source(kind, row, index * heads.dim + col);
            squares += element * element;
            element *= constants[kind * heads.dim + col];
        }
        head[col] = element;
    }
    let epsilon = vec3(append.query_epsilon, append.key_epsilon, append.value_epsilon)[kind];
    if epsilon >= 0.0 {
        let factor = rms_factor(squares, heads.dim, epsilon, item);
        for (var col = item; col < heads.dim; col += GROUP) {
            head[col] *= factor;
        }
    }
    workgroupBarrier();
    for (var pair = item; pair < append.pairs && kind != VALUE; pair += GROUP) {
        let entry = 3u * heads.dim + 2u * pair;
        let angle = f32(coordinate(row, u32(constants[entry + 1u]))) * constants[entry];
        let turn = cosine_and_sine(angle) * append.amplitude;
        let x = head[pair];
        let y = head[pair + append.pairs];
        head[pair] = x * turn.x - y * turn.y;
        head[pair + append.pairs] = y * turn.x + x * turn.y;
    }
    workgroupBarrier();

    if item >= QUADS {
        return;
    }
    if kind == QUERY {
        let growth = 1.0 + append.growth_beta * log(1.0 + f32(position / append.growth_period));
        queries[(row * heads.heads + index) * QUADS + item] = head_quad(item) * (append.scale * growth);
    } else if kind == KEY {
        append_to_keys(block_of(span, position / PAGE, group.z), position % PAGE, item);
    } else {
        append_to_values(block_of(span, position / PAGE, group.z), position % PAGE, item);
    }
}
