// Narrow numbers to and from floats, four at a time where they share a word.

const EACH_BYTE = 0x01010101u;

// Each unsigned byte less `zero`. Converting integers is slow on GPUs, but a field at bit `p`, under the
// exponent of 2^(23 - p), reads as that power plus the field.
fn byte_levels(word: u32, zero: f32) -> vec4f {
    let fields = vec4(word, word, word >> 16u, word >> 16u) & vec4(0xffu, 0xff00u, 0xffu, 0xff00u);
    let powers = vec4(8388608.0, 32768.0, 8388608.0, 32768.0);
    return bitcast<vec4f>(fields | vec4(0x4b000000u, 0x47000000u, 0x4b000000u, 0x47000000u)) - (powers + zero);
}

fn decode_bf16(words: vec2u) -> vec4f {
    return bitcast<vec4f>(vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
}

fn decode_f16(words: vec2u) -> vec4f {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

// A minifloat's code is first read as if it were normal. Below the least normal value,
// `2 * normal - least` is the right value and the smaller of the two, so no subnormal float is needed:
// a device may flush those.
fn decode_e4m3(word: u32) -> vec4f {
    let codes = vec4(word) >> vec4(0u, 8u, 16u, 24u);
    let normal = bitcast<vec4f>(((codes & vec4(0x7fu)) << vec4(20u)) + (120u << 23u));
    let magnitude = min(normal, 2.0 * normal - 0.015625);
    return bitcast<vec4f>(bitcast<vec4u>(magnitude) | ((codes & vec4(0x80u)) << vec4(24u)));
}

// From the low four nibbles.
fn decode_e2m1(word: u32) -> vec4f {
    let codes = vec4(word) >> vec4(0u, 4u, 8u, 12u);
    let normal = bitcast<vec4f>(((codes & vec4(7u)) << vec4(22u)) + (126u << 23u));
    let magnitude = min(normal, 2.0 * normal - 1.0);
    return bitcast<vec4f>(bitcast<vec4u>(magnitude) | ((codes & vec4(8u)) << vec4(28u)));
}

// The nearest code, ties to even, for a magnitude that is counted in the format's least steps.
fn encode_magnitude(steps: f32, mantissa: u32) -> u32 {
    let shift = max(bitcast<u32>(steps) >> 23u, 127u + mantissa) - (127u + mantissa);
    return (shift << mantissa) + u32(round(steps * bitcast<f32>((127u - shift) << 23u)));
}

fn encode_e4m3(x: f32) -> u32 {
    return ((bitcast<u32>(x) >> 31u) << 7u) | encode_magnitude(min(abs(x), 448.0) * 512.0, 3u);
}

fn encode_e2m1(x: f32) -> u32 {
    return ((bitcast<u32>(x) >> 31u) << 3u) | encode_magnitude(min(abs(x), 6.0) * 2.0, 1u);
}

// Of a number that is not negative. `pack2x16float` may round either way.
fn encode_f16(x: f32) -> u32 {
    return encode_magnitude(min(x, 65504.0) * 16777216.0, 10u);
}

fn encode_bf16(x: vec4f) -> vec2u {
    let bits = bitcast<vec4u>(x);
    let rounded = (bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) >> vec4(16u);
    return rounded.xz | (rounded.yw << vec2(16u));
}

// The nearest signed bytes.
fn encode_int8(x: vec4f) -> u32 {
    let codes = bitcast<vec4u>(vec4i(clamp(round(x), vec4(-127.0), vec4(127.0))));
    let bytes = (codes & vec4(0xffu)) << vec4(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// The bits of the largest magnitude. Unlike `max` of floats, it keeps a NaN.
fn peak_bits(x: vec4f) -> u32 {
    let bits = bitcast<vec4u>(x) & vec4(0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}
