// Packed weights, which crates/opencl/src/packing.rs writes.
//
// A matrix is a list of bands, each of two strips of 8 rows. A strip holds its codes, chunk after
// chunk, and then each plane of scales. Everything in it is interleaved by row, so that work-items
// with a row each read neighbouring addresses.
//
// In a chunk, a row has `bits` words: first `bits / 4` quads, then `bits % 4` single words. Codes
// of 8 bits or more fill the quads in order. For narrower ones, the quad holds the low four bits of
// column `8 i + j` in nibble `j` of word `i`, and each single word one further bit, at `4 j + i`.

#define STRIP 8

enum { CODE_F32, CODE_F16, CODE_BF16, CODE_INT, CODE_NON_LINEAR, CODE_E2M1, CODE_E4M3 };
enum { UNSCALED, GROUPED, NESTED, PER_ROW, PER_128, E4M3_PER_16 };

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

// The bands of a matrix that one allocation holds.
typedef struct {
    Format format;
    uint chunks;
    uint strip_bytes;
    // Where each plane begins in a strip.
    uint scales, minima, sub_scales, sub_minima, wide_scales;
    uint first_band;
    uint bands;
} Shard;

// One chunk of one row. Each run of 16 weights is `levels * affine.x - affine.y`.
typedef struct {
    float16 low, high;
    float2 low_affine, high_affine;
} Chunk;

// Integers become floats without a conversion, which is slow on GPUs: a field at bit `p`, under the
// exponent of 2^(23 - p), reads as that power plus the field.
#define FOUR_TIMES(a, b, c, d) a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d
#define NIBBLE_PLACES ((uint16)(FOUR_TIMES(0, 4, 8, 12)))
#define BYTE_PLACES ((uint16)(FOUR_TIMES(0, 8, 0, 8)))

INLINE float16 field_levels(uint16 fields, uint16 places, uint zero) {
    const uint16 power = ((uint16)(150) - places) << 23;
    return as_float16(fields | power) - (as_float16(power) + (float)zero);
}

// Sixteen nibbles, each left at its NIBBLE_PLACES.
INLINE uint16 nibble_fields(uint2 words) {
    const uint2 upper = words >> 16;
    return (uint16)(words.xxxx, upper.xxxx, words.yyyy, upper.yyyy) & (uint16)(15) << NIBBLE_PLACES;
}

INLINE uint16 byte_fields(uint4 words) {
    const uint8 halves = (uint8)(words, words >> 16);
    return halves.s0044115522663377 & (uint16)(255) << BYTE_PLACES;
}

// IQ4_LEVELS plus 128, from registers: a table in constant memory would be read one lane at a time.
INLINE float16 non_linear_levels(uint16 code) {
    const int16 odd = as_int16(code << 29);
    const uint16 low = select((uint16)(0x3f2d1801), (uint16)(0x766a5d4f), odd);
    const uint16 high = select((uint16)(0xa6998d81), (uint16)(0xf1d9c5b5), odd);
    const uint16 word = select(low, high, as_int16(code << 28));
    return field_levels(word >> ((code & 3u) << 3) & 255u, (uint16)(0), 128);
}

INLINE float16 narrow_levels(Format format, uint2 low, uint2 high) {
    uint16 fields = nibble_fields(low);
    if (format.code == CODE_E2M1) return decode_e2m1_16(fields >> NIBBLE_PLACES);
    if (format.code == CODE_NON_LINEAR) return non_linear_levels(fields >> NIBBLE_PLACES);
    if (format.bits > 4) fields |= nibble_fields(high) << 4;
    return field_levels(fields, NIBBLE_PLACES, format.zero);
}

// Run 0 or 1 of a chunk whose codes have 8 bits or more.
INLINE float16 wide_levels(Format format, global const uint4 *quads, uint run) {
    quads += run * (format.bits / 8) * STRIP;
    if (format.bits == 8) {
        const uint16 fields = byte_fields(quads[0]);
        if (format.code == CODE_E4M3) return decode_e4m3_16(fields >> BYTE_PLACES);
        return field_levels(fields, BYTE_PLACES, format.zero);
    }
    if (format.code == CODE_F16) {
        global const half *halves = (global const half *)quads;
        return (float16)(vloada_half8(0, halves), vloada_half8(STRIP, halves));
    }
    const uint8 words = (uint8)(quads[0], quads[STRIP]);
    if (format.code == CODE_BF16) {
        return as_float16((uint16)(words << 16, words & 0xffff0000u).s08192a3b4c5d6e7f);
    }
    return as_float16((uint16)(words, quads[2 * STRIP], quads[3 * STRIP]));
}

INLINE float half_at(global const uchar *plane, uint index, uint lane) {
    return vload_half(index * STRIP + lane, (global const half *)plane);
}

INLINE float2 affine_at(Format format, Shard shard, global const uchar *strip, uint lane, uint col) {
    if (format.scaling == UNSCALED) return (float2)(1.0f, 0.0f);
    const uint group = col >> format.group_shift, item = group * STRIP + lane;
    if (format.scaling == GROUPED || format.scaling == NESTED) {
        const uint block = format.scaling == NESTED ? col / 256 : group;
        float2 affine = (float2)(half_at(strip + shard.scales, block, lane), 0.0f);
        if (format.has_minima) affine.y = half_at(strip + shard.minima, block, lane);
        if (format.scaling == NESTED) {
            affine.x *= as_char(strip[shard.sub_scales + item]);
            if (format.has_minima) affine.y *= strip[shard.sub_minima + item];
        }
        return affine;
    }
    global const float *wide = (global const float *)(strip + shard.wide_scales);
    float scale = wide[format.scaling == PER_128 ? item : lane];
    if (format.scaling == E4M3_PER_16) scale *= decode_e4m3(strip[shard.sub_scales + item]);
    return (float2)(scale, 0.0f);
}

// Chunk `index` of row `lane` of a strip.
INLINE Chunk load_chunk(Format format, Shard shard, global const uchar *strip, uint lane, uint index) {
    global const uint *words = (global const uint *)strip + index * format.bits * STRIP;
    global const uint4 *quads = (global const uint4 *)words + lane;
    Chunk chunk;
    if (format.bits >= 8) {
        chunk.low = wide_levels(format, quads, 0);
        chunk.high = wide_levels(format, quads, 1);
    } else {
        uint4 singles = 0;
        for (uint bit = 0; bit < format.bits % 4; bit++) {
            const uint word = words[((format.bits & 4) + bit) * STRIP + lane];
            singles |= ((uint4)(word) >> (uint4)(0, 1, 2, 3) & 0x11111111u) << bit;
        }
        uint4 nibbles = singles;
        if (format.bits >= 4) nibbles = quads[0];
        chunk.low = narrow_levels(format, nibbles.lo, singles.lo);
        chunk.high = narrow_levels(format, nibbles.hi, singles.hi);
    }
    chunk.low_affine = chunk.high_affine = affine_at(format, shard, strip, lane, index * CHUNK);
    if (format.group_shift == 4) {
        chunk.high_affine = affine_at(format, shard, strip, lane, index * CHUNK + 16);
    }
    return chunk;
}

INLINE float16 scaled(Format format, float16 levels, float2 affine) {
    return format.has_minima ? levels * affine.x - affine.y : levels * affine.x;
}

// A chunk of inputs in half precision: `values * scale`, with no value past 1.
typedef struct {
    uint4 values[4];
    float scale;
    float padding[3];
} NarrowChunk;
