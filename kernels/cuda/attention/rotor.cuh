// Normalises and rotates heads. Each of `Width / 8` neighbouring lanes has 8 of a head's values.
#pragma once

#include "attention/parameters.cuh"

enum class Role { query, key, value };

// A lane's values as they come, and the value that each turns with.
struct RawChunk {
    float own[8];
    float partners[8];
};

// Reduces the angle first: the hardware's sine is accurate only near zero, and the library's keeps
// a table in local memory.
DEVICE float2 sine_and_cosine(float angle) {
    const float turns = rintf(angle * 0.159154943f);
    angle = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
    return {__sinf(angle), __cosf(angle)};
}

// The factors that all heads of one token and role share. Making it reads no activation.
template <u32 Width>
struct Rotor {
    float own[8];
    float partners[8];
    u32 pairs;
    bool normalises;
    float epsilon;

    static DEVICE u32 first() { return threadIdx.x % (Width / 8) * 8; }

    DEVICE u32 partner(u32 index) const { return index < pairs ? index + pairs : index - pairs; }

    DEVICE Rotor(const Parameters& p, Role role, u32 row) {
        const bool is_query = role == Role::query;
        const float* norm = is_query ? p.query_norm : role == Role::key ? p.key_norm : nullptr;
        const float scale = is_query ? 1.44269504f * rsqrtf(p.head_dim) : 1.0f;
        const auto weight = [&](u32 at) { return norm && at < p.head_dim ? scale * norm[at] : scale; };
        const uint3 place = p.coordinates[row];
        pairs = role == Role::value ? 0 : p.pairs;
        normalises = norm != nullptr;
        epsilon = is_query ? p.query_epsilon : p.key_epsilon;
        // All loads come before the first use of any, so that they wait together.
        float frequencies[8];
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u32 index = first() + i;
            own[i] = weight(index);
            partners[i] = index < 2 * pairs ? weight(partner(index)) : 0.0f;
            frequencies[i] = index < 2 * pairs ? p.frequencies[min(index, partner(index))] : 0.0f;
        }
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u32 index = first() + i, pair = min(index, partner(index));
            const u32 coordinate = pair % 3 == 1 && pair / 3 < p.spatial_pairs[0]   ? place.y
                                   : pair % 3 == 2 && pair / 3 < p.spatial_pairs[1] ? place.z
                                                                                    : place.x;
            const float2 turn = sine_and_cosine(__fmul_rn(coordinate, frequencies[i]));
            own[i] *= index < 2 * pairs ? p.amplitude * turn.y : 1.0f;
            partners[i] *= p.amplitude * (index < pairs ? -turn.x : turn.x);
        }
    }

    // Values from `size` on read as zero.
    DEVICE RawChunk load(const float* head, u32 size) const {
        RawChunk raw;
        const float* from = head + first();
        if (first() + 8 <= size && reinterpret_cast<u64>(from) % 16 == 0) {
            const float4 a = reinterpret_cast<const float4*>(from)[0];
            const float4 b = reinterpret_cast<const float4*>(from)[1];
            raw = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        } else {
#pragma unroll
            for (u32 i = 0; i < 8; ++i) raw.own[i] = first() + i < size ? from[i] : 0.0f;
        }
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u32 index = first() + i;
            raw.partners[i] = index < min(2 * pairs, size) ? head[partner(index)] : 0.0f;
        }
        return raw;
    }

    // Whole warps call it.
    DEVICE void apply(const Parameters& p, const RawChunk& raw, float (&turned)[8]) const {
        float squares = 0.0f;
#pragma unroll
        for (float value : raw.own) squares = fmaf(value, value, squares);
        squares = warp_sum<Width / 8>(squares);
        const float factor = normalises ? rsqrtf(__fdividef(squares, p.head_dim) + epsilon) : 1.0f;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            turned[i] = factor * fmaf(raw.own[i], own[i], raw.partners[i] * partners[i]);
        }
    }
};
