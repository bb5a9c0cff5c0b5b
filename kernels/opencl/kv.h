// Reads and writes the blocks of the KV cache, which crates/gpu/src/ops/attention.rs describes.

enum { KV_BF16, KV_INT8, KV_FP8, KV_NVFP4 };

// How the blocks of keys, or of values, are stored.
typedef struct {
    uint format;
    uint block_bytes;
    // Where the scales begin in a block.
    uint scales;
} KvBlockLayout;

// The values under one scale are `1 << shift` quads.
INLINE uint kv_group_shift(uint format) { return format == KV_INT8 ? 4 : format == KV_NVFP4 ? 2 : 7; }

// The quad that is stored at `place`, and is number `quad` of the head at `position`.
INLINE float4 load_quad(KvBlockLayout cache, global const uchar *block, uint place, uint position, uint quad) {
    if (cache.format == KV_BF16) {
        const uint2 words = ((global const uint2 *)block)[place];
        return as_float4((uint4)(words << 16, words & 0xffff0000u).xzyw);
    }
    const uint group = (quad >> kv_group_shift(cache.format)) * PAGE + position;
    if (cache.format == KV_NVFP4) {
        const uint4 codes = (uint4)(((global const ushort *)block)[place]) >> (uint4)(0, 4, 8, 12);
        return decode_e2m1_4(codes) * decode_e4m3(block[cache.scales + group]);
    }
    const uint word = ((global const uint *)block)[place];
    const float scale = vload_half(group, (global const half *)(block + cache.scales));
    if (cache.format == KV_INT8) return convert_float4(as_char4(word)) * scale;
    return decode_e4m3_4((uint4)(word) >> (uint4)(0, 8, 16, 24)) * scale;
}

// OpenCL's division may be 2.5 ulp off, which would move ties to the wrong code.
INLINE float divide(float x, float y) {
    const float quotient = x / y;
    return fma(fma(-quotient, y, x), 1.0f / y, quotient);
}

// Stores quad number `quad` of `head`, which has `quads`, and its group's scale if it is the first.
INLINE void store_quad(KvBlockLayout cache, global uchar *block, uint place, uint position, uint quad,
                       local const float *head, uint quads) {
    if (cache.format == KV_BF16) {
        const uint4 bits = as_uint4(vload4(quad, head));
        const uint4 rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
        ((global uint2 *)block)[place] = rounded.even | rounded.odd << 16;
        return;
    }
    const uint shift = kv_group_shift(cache.format);
    const uint first = quad >> shift << shift;
    const uint group = (quad >> shift) * PAGE + position;
    float peak = 0.0f;
    for (uint i = 4 * first; i < 4 * min(first + (1 << shift), quads); i++) peak = fmax(peak, fabs(head[i]));

    float scale;
    if (cache.format == KV_NVFP4) {
        const uint code = encode_e4m3(divide(peak, 6.0f));
        scale = decode_e4m3(code);
        if (quad == first) block[cache.scales + group] = code;
    } else {
        ushort bits;
        const float exact = divide(peak, cache.format == KV_INT8 ? 127.0f : 448.0f);
        vstore_half_rte(fmin(exact, 65504.0f), 0, (private half *)&bits);
        scale = vload_half(0, (private const half *)&bits);
        if (quad == first) ((global ushort *)(block + cache.scales))[group] = bits;
    }

    uint codes = 0;
    for (uint i = 0; i < 4; i++) {
        const float level = scale == 0.0f ? 0.0f : divide(head[4 * quad + i], scale);
        if (cache.format == KV_NVFP4) codes |= encode_e2m1(level) << 4 * i;
        else if (cache.format == KV_FP8) codes |= encode_e4m3(level) << 8 * i;
        else codes |= ((int)clamp(rint(level), -127.0f, 127.0f) & 255u) << 8 * i;
    }
    if (cache.format == KV_NVFP4) ((global ushort *)block)[place] = codes;
    else ((global uint *)block)[place] = codes;
}
