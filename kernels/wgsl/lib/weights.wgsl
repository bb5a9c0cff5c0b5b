// Packed weights, whose layout crates/gpu/src/packing.rs describes. The kernel binds them as `weights`,
// and has their `shard` among its arguments. Addresses count words.
# set quads = bits // 4
# set singles = bits % 4
# set entry_bytes = entry_bytes or 0
# set halves = 2 if group_shift == 4 else 1

const PANEL_ROWS = 8u;

// The row blocks of a matrix that one allocation holds.
struct Shard {
    // The format, for kernels that are not compiled for it.
# for word in range(6)
    format{{ word }}: u32,
# endfor
    chunks: u32,
    panel_bytes: u32,
    // The byte where each plane begins in a panel.
    scales: u32,
    minima: u32,
    sub_scales: u32,
    sub_minima: u32,
    wide_scales: u32,
    entry_bits: u32,
    first_row_block: u32,
    row_blocks: u32,
}

// One row: where its panel begins, and its place in that.
struct WeightRow {
    panel: u32,
    lane: u32,
}

// One chunk of one row as it is read, so that the wait for it can be put off. Each member but `quads`
// and `singles` is the word that has this row's element of a plane. Those that a format lacks stay zero.
struct Packed {
    quads: array<vec4u, {{ quads or 1 }}>,
    singles: vec3u,
    scale: u32,
    minimum: u32,
    // For each half of the chunk.
    sub_scales: vec2u,
    sub_minima: vec2u,
    entry_bits: vec2u,
}

// `row` counts from the first of a row block, which counts from the shard's first.
fn weight_row(row_block: u32, row: u32) -> WeightRow {
    return WeightRow((2u * row_block + row / PANEL_ROWS) * (args.shard.panel_bytes / 4u), row % PANEL_ROWS);
}

fn weight_word(address: u32) -> u32 {
    return weights[address / 4u][address % 4u];
}

// The word that has a row's element number `index` of a plane whose elements have `size` bytes.
fn plane_word(row: WeightRow, plane: u32, size: u32, index: u32) -> u32 {
    return weight_word(row.panel + (plane + size * row.lane) / 4u + 2u * size * index);
}

fn own_byte(word: u32, row: WeightRow) -> u32 {
    return extractBits(word, 8u * (row.lane % 4u), 8u);
}

fn own_half(word: u32, row: WeightRow) -> f32 {
    return unpack2x16float(word >> (16u * (row.lane % 2u))).x;
}

fn load_chunk(row: WeightRow, chunk: u32) -> Packed {
    var packed: Packed;
    let codes = row.panel / 4u + chunk * {{ 2 * bits }}u;
# for quad in range(quads)
    packed.quads[{{ quad }}] = weights[codes + {{ quad }}u * PANEL_ROWS + row.lane];
# endfor
# for single in range(singles)
    packed.singles[{{ single }}] = weights[codes + {{ 8 * quads + 2 * single }}u + row.lane / 4u][row.lane % 4u];
# endfor
    let group = (chunk * CHUNK) >> {{ group_shift }}u;
# if scaling in ["grouped", "nested"]
    let block = {{ "group" if scaling == "grouped" else "chunk / 8u" }};
    packed.scale = plane_word(row, args.shard.scales, 2u, block);
#   if minima
    packed.minimum = plane_word(row, args.shard.minima, 2u, block);
#   endif
# elif scaling in ["per_row", "per_128", "e4m3_per_16"]
    packed.scale = plane_word(row, args.shard.wide_scales, 4u, {{ "group" if scaling == "per_128" else "0u" }});
# endif
# for half in range(halves) if scaling in ["nested", "e4m3_per_16", "e8m0_per_32"]
    packed.sub_scales[{{ half }}] = plane_word(row, args.shard.sub_scales, 1u, group + {{ half }}u);
#   if minima
    packed.sub_minima[{{ half }}] = plane_word(row, args.shard.sub_minima, 1u, group + {{ half }}u);
#   endif
# endfor
# for byte in range(entry_bytes)
    packed.entry_bits[{{ byte }}] = plane_word(row, args.shard.entry_bits, 1u, {{ entry_bytes }}u * chunk + {{ byte }}u);
# endfor
    return packed;
}

// A weight in this half of the chunk is `level * affine.x - affine.y`.
fn affine(packed: Packed, row: WeightRow, half: u32) -> vec2f {
    let sub_scale = own_byte(packed.sub_scales[half % {{ halves }}u], row);
# if scaling == "none"
    let scale = 1.0;
# elif scaling == "grouped"
    let scale = own_half(packed.scale, row);
# elif scaling == "nested"
    let scale = own_half(packed.scale, row) * byte_levels(sub_scale ^ 128u, 128.0).x;
# elif scaling == "e4m3_per_16"
    let scale = bitcast<f32>(packed.scale) * decode_e4m3(sub_scale).x;
# elif scaling == "e8m0_per_32"
    let scale = bitcast<f32>(sub_scale << 23u);
# else
    let scale = bitcast<f32>(packed.scale);
# endif
# if not minima
    let minimum = 0.0;
# elif scaling == "grouped"
    let minimum = own_half(packed.minimum, row);
# else
    let sub_minimum = own_byte(packed.sub_minima[half % {{ halves }}u], row);
    let minimum = own_half(packed.minimum, row) * byte_levels(sub_minimum, 0.0).x;
# endif
    return vec2(scale * {{ unit }}, minimum);
}

# if code == "table"
// Reading a constant array by each work-item's own index is slow, and workgroup memory is not.
var<workgroup> code_table: array<u32, 16>;

fn look_up(codes: u32) -> u32 {
    return code_table[codes & 15u] | (code_table[(codes >> 8u) & 15u] << 8u)
        | (code_table[(codes >> 16u) & 15u] << 16u) | (code_table[(codes >> 24u) & 15u] << 24u);
}
# endif

// Every work-item calls it before it decodes.
fn start_decoding(item: u32) {
# if code == "table"
    if item < 16u {
        var levels = vec4u({{ table_words | join("u, ") }}u);
        code_table[item] = extractBits(levels[item / 4u], 8u * (item % 4u), 8u);
    }
    workgroupBarrier();
# endif
}

# if has_byte_codes
// A chunk's levels are these unsigned bytes less ZERO.
const ZERO = {{ zero }};

fn byte_codes(packed: Packed, row: WeightRow) -> array<u32, 8> {
    var fours: array<u32, 8>;
#   if code == "codebook"
    let codebook = args.shard.row_blocks * (args.shard.panel_bytes / 2u);
    let high = own_byte(packed.entry_bits.x, row) | (own_byte(packed.entry_bits.y, row) << 8u);
#   endif
#   for four in range(8)
    {
#     if code == "codebook"
#       set entry = four // entry_words
#       set high_bits = entry_bytes * entry_words
        let entry = extractBits(packed.singles[{{ entry // 4 }}], {{ 8 * (entry % 4) }}u, 8u)
            | (extractBits(high, {{ entry * high_bits }}u, {{ high_bits }}u) << 8u);
        var codes = weight_word(codebook + {{ entry_words }}u * entry + {{ four % entry_words }}u);
#       if has_signs
        // No magnitude is zero, so negating one carries nothing into the next byte.
        let negative = (packed.singles[{{ singles - 1 }}] >> {{ four }}u) & EACH_BYTE;
        codes = (codes ^ (negative * 255u)) + negative;
#       endif
        codes ^= 128u * EACH_BYTE;
#     elif bits == 8
        let codes = packed.quads[{{ four // 4 }}][{{ four % 4 }}];
#     else
        var codes = (packed.quads[0][{{ four // 2 }}] >> {{ 4 * (four % 2) }}u) & (15u * EACH_BYTE);
#       for single in range(singles)
#         set bit = 4 * quads + single
#         set place = 4 * (four % 2) + four // 2
#         set shift = ">> " ~ (place - bit) if place >= bit else "<< " ~ (bit - place)
        codes |= (packed.singles[{{ single }}] {{ shift }}u) & (EACH_BYTE << {{ bit }}u);
#       endfor
#     endif
        fours[{{ four }}] = {{ {"table": "look_up(codes)", "sign": "2u * codes"}[code] or "codes" }};
    }
#   endfor
    return fours;
}
# endif

// A chunk's weights, four at a time.
fn decode(packed: Packed, row: WeightRow) -> array<vec4f, 8> {
    var fours: array<vec4f, 8>;
# if has_byte_codes
    let codes = byte_codes(packed, row);
# endif
    let affines = array(affine(packed, row, 0u), affine(packed, row, 1u));
# for four in range(8)
    {
#   if code == "f32"
        let levels = bitcast<vec4f>(packed.quads[{{ four }}]);
#   elif code in ["f16", "bf16"]
        let levels = decode_{{ code }}(packed.quads[{{ four // 2 }}].{{ "zw" if four % 2 else "xy" }});
#   elif code == "e4m3"
        let levels = decode_e4m3(packed.quads[{{ four // 4 }}][{{ four % 4 }}]);
#   else
        let levels = byte_levels(codes[{{ four }}], ZERO);
#   endif
        fours[{{ four }}] = levels * affines[{{ four // 4 }}].x - affines[{{ four // 4 }}].y;
    }
# endfor
    return fours;
}
