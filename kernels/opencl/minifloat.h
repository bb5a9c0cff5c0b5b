// The 8-bit (E4M3) and 4-bit (E2M1) floats, for scalars and vectors alike. A code is first read as
// if it were normal. Below the least normal value, `2 * normal - least` is the right value and the
// smaller of the two, so no subnormal number is needed: a device may flush those.

#define MINIFLOAT_DECODERS(N)                                                              \
    INLINE float##N decode_e4m3_##N(uint##N code) {                                        \
        const float##N normal = as_float##N(((code & 0x7fu) << 20) + (120u << 23));        \
        const float##N magnitude = min(normal, 2.0f * normal - 0x1p-6f);                   \
        return as_float##N(as_uint##N(magnitude) | (code & 0x80u) << 24);                  \
    }                                                                                      \
    INLINE float##N decode_e2m1_##N(uint##N code) {                                        \
        const float##N normal = as_float##N(((code & 7u) << 22) + (126u << 23));           \
        const float##N magnitude = min(normal, 2.0f * normal - 1.0f);                      \
        return as_float##N(as_uint##N(magnitude) | (code & 8u) << 28);                     \
    }

MINIFLOAT_DECODERS(4)
MINIFLOAT_DECODERS(16)

INLINE float decode_e4m3(uint code) { return decode_e4m3_4((uint4)(code)).x; }

// The nearest code, ties to even, for a magnitude that is counted in the format's least steps.
INLINE uint encode_magnitude(float steps, uint mantissa) {
    const uint shift = sub_sat(as_uint(steps) >> 23, 127 + mantissa);
    return (shift << mantissa) + (uint)rint(steps * as_float((127 - shift) << 23));
}

INLINE uint encode_e4m3(float x) {
    return as_uint(x) >> 31 << 7 | encode_magnitude(fmin(fabs(x), 448.0f) * 512.0f, 3);
}

INLINE uint encode_e2m1(float x) {
    return as_uint(x) >> 31 << 3 | encode_magnitude(fmin(fabs(x), 6.0f) * 2.0f, 1);
}
