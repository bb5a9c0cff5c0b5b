// What the delta net's kernels share. `Width` is the size that keys and values are padded to with
// zeros, which the recurrence keeps at zero.
#pragma once

#include "common.cuh"
#include "tables.cuh"

namespace delta {

enum Part : u32 { query, key, value, gate };

struct Parameters {
    View qkv, z, a, b, output;
    View states;  // one row per slot
    const float* convolution;
    const float* decay;
    const float* dt_bias;
    const float* norm;
    u16* convolved;
    void* solved;
    const SpanRecord* spans;
    const u32* chunks;
    u32 key_heads, value_heads, key_dim, value_dim, taps, tiled;
    u32 head_values;  // in one value head's part of a slot
    float norm_epsilon, length_epsilon;

    DEVICE u32 key_head(u32 head) const {
        return tiled ? head % key_heads : head / (value_heads / key_heads);
    }

    DEVICE u32 channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }

    DEVICE u32 dim(u32 part) const { return part == value ? value_dim : key_dim; }

    // The first column of `qkv` that holds this part of a value head's input.
    DEVICE u32 first_channel(u32 part, u32 head) const {
        return part * key_heads * key_dim + (part == value ? head : key_head(head)) * dim(part);
    }

    // `Width` value rows of `Width` keys.
    template <int Width>
    DEVICE float* state(u32 slot, u32 head) const {
        return states.row(slot) + u64(head) * head_values;
    }

    // The convolution's input `age` tokens before the newest that the slot has seen.
    template <int Width>
    DEVICE float* history(u32 slot, u32 head, u32 part, u32 age) const {
        return state<Width>(slot, head) + Width * (Width + 3 * age + part);
    }

    // The weight of the input `age` tokens before the current one.
    DEVICE float tap(u32 channel, u32 age) const {
        return age < taps ? convolution[(taps - 1 - age) * channels() + channel] : 0.0f;
    }
};

DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(__expf(-fabsf(x))); }

}  // namespace delta
