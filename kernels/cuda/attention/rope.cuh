// The RMS norm and RoPE of a head. Each of `Width / 8` neighbouring lanes has 8 of its values.
#pragma once

#include "attention/parameters.cuh"

enum class Role { query, key, value };

// A lane's values before RoPE, and the value that each is paired with.
struct RawChunk {
    float own[8];
    float partners[8];
};

// Reduces the angle first: the hardware's sine is accurate only near zero, and the library's keeps
// a table in local memory.
DEVICE float2 sine_and_cosine(float angle) {
    const float rotations = rintf(angle * 0.159154943f);
    angle = fmaf(rotations, 1.74845553e-7f, fmaf(rotations, -6.28318548f, angle));
    return {__sinf(angle), __cosf(angle)};
}

// The RoPE factors that all heads of one token and role share. The constructor reads no activation,
// so it may run before `await_inputs`.
template <u32 Width>
struct Rope {
    float own[8];
    float other[8];
    u32 partners[8];
    float epsilon;

    static DEVICE u32 first() { return threadIdx.x % (Width / 8) * 8; }

    DEVICE Rope(const Parameters& p, Role role, u32 row)
        : epsilon(role == Role::query ? p.query_epsilon
                  : role == Role::key ? p.key_epsilon
                                      : -1.0f) {
        const uint4* rotations =
            reinterpret_cast<const uint4*>(p.rotations + u32(role) * Width + first());
        const uint3 place = p.coordinates[row];
        const float time = place.x, height = place.y, width = place.z;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const uint4 words = rotations[i];
            const RopeEntry entry = reinterpret_cast<const RopeEntry&>(words);
            const float coordinate = entry.axis == 0 ? time : entry.axis == 1 ? height : width;
            const float2 unit = sine_and_cosine(__fmul_rn(coordinate, entry.frequency));
            own[i] = entry.frequency == 0.0f ? entry.own : entry.own * unit.y;
            other[i] = entry.other * unit.x;
            partners[i] = entry.partner;
        }
    }

    DEVICE RawChunk load(const Parameters& p, const float* head) const {
        RawChunk raw;
        const float* from = head + first();
        const int left = p.head_dim - first();
        if (left >= 8 && reinterpret_cast<u64>(from) % 16 == 0) {
            const float4 a = reinterpret_cast<const float4*>(from)[0];
            const float4 b = reinterpret_cast<const float4*>(from)[1];
            raw = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        } else {
#pragma unroll
            for (int i = 0; i < 8; ++i) raw.own[i] = i < left ? from[i] : 0.0f;
        }
#pragma unroll
        for (u32 i = 0; i < 8; ++i) raw.partners[i] = head[partners[i]];
        return raw;
    }

    // Whole warps call it.
    DEVICE void apply(const Parameters& p, const RawChunk& raw, float (&rotated)[8]) const {
        float squares = 0.0f;
#pragma unroll
        for (float value : raw.own) squares = fmaf(value, value, squares);
        squares = warp_sum<Width / 8>(squares);
        const float factor =
            epsilon >= 0.0f ? rsqrtf(__fdividef(squares, p.head_dim) + epsilon) : 1.0f;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            rotated[i] = factor * fmaf(raw.own[i], own[i], raw.partners[i] * other[i]);
        }
    }
};
