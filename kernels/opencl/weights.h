// Decodes packed weights. crates/gpu/src/packing.rs writes them, and describes their layout.

#define PANEL_ROWS 8

enum { CODE_F32, CODE_F16, CODE_BF16, CODE_INT, CODE_NON_LINEAR, CODE_E2M1, CODE_E4M3 };
enum { UNSCALED, GROUPED, NESTED, PER_ROW, PER_128, E4M3_PER_16, E8M0_PER_32 };

// The `Code` and `Scaling` of ninfer-weights.
typedef struct {
    uint code;
    uint bits;
    uint zero;
    uint scaling;
    // A group has `1 << group_shift` columns.
    uint group_shift;
    uint has_minima;
} Format;

// The row blocks of a matrix that one allocation holds.
typedef struct {
    Format format;
    uint chunks;
    uint panel_bytes;
    // Where each plane begins in a panel. Only codebooks have the last, and those are widened first.
    uint scales, minima, sub_scales, sub_minima, wide_scales, entry_bits;
    uint first_row_block;
    uint row_blocks;
} Shard;

// One chunk of one row, as it is read.
typedef struct {
    uint16 first, second;
    uint4 singles;
    float4 affines;
} Packed;

// The same, decoded. Each run of 16 weights is `levels * affine.x - affine.y`.
typedef struct {
    float16 low, high;
    float2 low_affine, high_affine;
} Chunk;

// Integers become floats without a conversion, which is slow on GPUs: a field at bit `p`, under the
// exponent of 2^(23 - p), reads as that power plus the field.
#define TWICE(a, b, c, d, e, f, g, h) a, b, c, d, e, f, g, h, a, b, c, d, e, f, g, h
#define NIBBLE_PLACES ((uint16)(TWICE(0, 8, 0, 8, 4, 12, 4, 12)))
#define BYTE_PLACES ((uint16)(TWICE(0, 8, 0, 8, 0, 8, 0, 8)))

INLINE float16 field_levels(uint16 fields, uint16 places, uint zero) {
    const uint16 power = ((uint16)(150) - places) << 23;
    return as_float16(fields | power) - (as_float16(power) + (float)zero);
}

// Sixteen codes, each left at its place. `mask` is not a constant, because an instruction has room
// for only one, and masking could then not be fused with setting the exponent.
INLINE uint16 nibble_fields(uint2 words, uint mask) {
    const uint4 halves = (uint4)(words, words >> 16);
    return halves.s0022002211331133 & (uint16)(mask) << NIBBLE_PLACES;
}

INLINE uint16 byte_fields(uint4 words, uint mask) {
    const uint8 halves = (uint8)(words, words >> 16);
    return halves.s0044115522663377 & (uint16)(mask) << BYTE_PLACES;
}

// IQ4_LEVELS plus 128, from registers: a table in constant memory would be read one lane at a time.
INLINE float16 non_linear_levels(uint16 code) {
    const int16 odd = as_int16(code << 29);
    const uint16 low = select((uint16)(0x3f2d1801), (uint16)(0x766a5d4f), odd);
    const uint16 high = select((uint16)(0xa6998d81), (uint16)(0xf1d9c5b5), odd);
    const uint16 word = select(low, high, as_int16(code << 28));
    return field_levels(word >> ((code & 3u) << 3) & 255u, (uint16)(0), 128);
}

// `low` and `high` have a nibble for each column.
INLINE float16 narrow_levels(Format format, uint2 low, uint2 high, uint mask) {
    if (format.bits > 4) {
        const uint2 first = bitselect(high << 4, low, (uint2)(0x0f0f0f0f));
        const uint2 second = bitselect(high, low >> 4, (uint2)(0x0f0f0f0f));
        const uint16 fields = byte_fields((uint4)(first, second).xzyw, mask);
        return field_levels(fields, BYTE_PLACES, format.zero);
    }
    if (format.code == CODE_INT) return field_levels(nibble_fields(low, mask), NIBBLE_PLACES, format.zero);
    const uint16 codes = nibble_fields(low, 15) >> NIBBLE_PLACES;
    return format.code == CODE_E2M1 ? decode_e2m1_16(codes) : non_linear_levels(codes);
}

INLINE float16 byte_levels(Format format, uint4 words, uint mask) {
    if (format.code == CODE_E4M3) return decode_e4m3_16(byte_fields(words, 255) >> BYTE_PLACES);
    return field_levels(byte_fields(words, mask), BYTE_PLACES, format.zero);
}

INLINE float16 short_levels(Format format, uint8 words) {
    if (format.code == CODE_F16) return vload_half16(0, (private const half *)&words);
    return as_float16((uint16)(words << 16, words & 0xffff0000u).s08192a3b4c5d6e7f);
}

INLINE float half_at(global const uchar *plane, uint index, uint lane) {
    return vload_half(index * PANEL_ROWS + lane, (global const half *)plane);
}

INLINE float2 affine_at(Format format, Shard shard, global const uchar *panel, uint lane, uint col) {
    if (format.scaling == UNSCALED) return (float2)(1.0f, 0.0f);
    const uint group = col >> format.group_shift;
    const uint item = group * PANEL_ROWS + lane;
    if (format.scaling == GROUPED || format.scaling == NESTED) {
        const uint block = format.scaling == NESTED ? col / 256 : group;
        float2 affine = (float2)(half_at(panel + shard.scales, block, lane), 0.0f);
        if (format.has_minima) affine.y = half_at(panel + shard.minima, block, lane);
        if (format.scaling == NESTED) {
            affine.x *= as_char(panel[shard.sub_scales + item]);
            if (format.has_minima) affine.y *= panel[shard.sub_minima + item];
        }
        return affine;
    }
    if (format.scaling == E8M0_PER_32) {
        return (float2)(as_float((uint)panel[shard.sub_scales + item] << 23), 0.0f);
    }
    global const float *wide = (global const float *)(panel + shard.wide_scales);
    float scale = wide[format.scaling == PER_128 ? item : lane];
    if (format.scaling == E4M3_PER_16) scale *= decode_e4m3(panel[shard.sub_scales + item]);
    return (float2)(scale, 0.0f);
}

// Chunk `index` of row `lane` of a panel.
INLINE Packed load_chunk(Format format, Shard shard, global const uchar *panel, uint lane, uint index) {
    global const uint *words = (global const uint *)panel + index * format.bits * PANEL_ROWS;
    global const uint4 *quads = (global const uint4 *)words + lane;
    Packed packed = {(uint16)(0), (uint16)(0), (uint4)(0)};
    if (format.bits >= 4) packed.first.lo.lo = quads[0];
    if (format.bits >= 8) packed.first.lo.hi = quads[PANEL_ROWS];
    if (format.bits >= 16) packed.first.hi = (uint8)(quads[2 * PANEL_ROWS], quads[3 * PANEL_ROWS]);
    if (format.bits == 32) {
        packed.second = (uint16)(quads[4 * PANEL_ROWS], quads[5 * PANEL_ROWS],
                                 quads[6 * PANEL_ROWS], quads[7 * PANEL_ROWS]);
    }
    words += (format.bits & 4) * PANEL_ROWS + lane;
    if (format.bits % 4 > 0) packed.singles.x = words[0];
    if (format.bits % 4 > 1) packed.singles.y = words[PANEL_ROWS];
    if (format.bits % 4 > 2) packed.singles.z = words[2 * PANEL_ROWS];

    packed.affines.lo = packed.affines.hi = affine_at(format, shard, panel, lane, index * CHUNK);
    if (format.group_shift == 4) packed.affines.hi = affine_at(format, shard, panel, lane, index * CHUNK + 16);
    return packed;
}

// A single word's bit for each column, in that column's nibble.
INLINE uint4 spread(uint word) { return (uint4)(word) >> (uint4)(0, 1, 2, 3) & 0x11111111u; }

INLINE Chunk decode(Format format, Shard shard, Packed packed) {
    const uint mask = (1u << shard.format.bits) - 1;
    Chunk chunk;
    chunk.low_affine = packed.affines.lo;
    chunk.high_affine = packed.affines.hi;
    if (format.bits == 32) {
        chunk.low = as_float16(packed.first);
        chunk.high = as_float16(packed.second);
    } else if (format.bits == 16) {
        chunk.low = short_levels(format, packed.first.lo);
        chunk.high = short_levels(format, packed.first.hi);
    } else if (format.bits == 8) {
        chunk.low = byte_levels(format, packed.first.lo.lo, mask);
        chunk.high = byte_levels(format, packed.first.lo.hi, mask);
    } else {
        const uint4 high =
            spread(packed.singles.x) | spread(packed.singles.y) << 1 | spread(packed.singles.z) << 2;
        const uint4 low = format.bits >= 4 ? packed.first.lo.lo : high;
        chunk.low = narrow_levels(format, low.lo, high.lo, mask);
        chunk.high = narrow_levels(format, low.hi, high.hi, mask);
    }
    return chunk;
}

INLINE float16 scaled(Format format, float16 levels, float2 affine) {
    return format.has_minima ? levels * affine.x - affine.y : levels * affine.x;
}
