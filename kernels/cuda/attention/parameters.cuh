// What crates/cuda/src/ops/attention.rs hands to every attention kernel.
//
// Kernels pad a head with zeros to `Width`: 64, 128 or 256 values. Scores are in powers of two,
// because queries are scaled by log2(e) / sqrt(head_dim) when they are rotated.
#pragma once

#include "attention/cache.cuh"

// One value of a head becomes `own * value * cos + other * values[partner] * sin`.
struct alignas(16) Turn {
    float own;
    float other;
    float frequency;
    u16 partner;
    u16 axis;
};

struct Parameters {
    View query;
    View key;
    View value;
    // `first` is null without a gate.
    View gate;
    View output;
    const Turn* turns;
    u8* cache;
    uint4* queries;
    float* partial_values;
    float2* partial_sums;
    const uint3* coordinates;
    const SpanRecord* spans;
    const void* pieces;
    const u32* pages;
    u32 heads;
    u32 kv_heads;
    u32 head_dim;
    u32 width;
    Format key_format;
    Format value_format;
    // Negative without a norm.
    float query_epsilon;
    float key_epsilon;
    // With long spans, into how many splits each one's pages are cut; with brief spans, zero.
    u32 splits;
    // The tokens of the longest brief span.
    u32 longest;
    u32 merge_slices;
    // 1 if each token sees its whole span.
    u32 sees_span;

    DEVICE bool is_brief() const { return splits == 0; }

    DEVICE u32 splits_of(const SpanRecord& span) const { return is_brief() ? span.pieces : splits; }

    // The first of a token's partial results, each of which has every head.
    DEVICE u32 first_partial(const SpanRecord& span, u32 token) const {
        return is_brief() ? span.first_piece * longest + token * span.pieces
                          : (span.row + token) * splits;
    }

    // Finds the span and token in a slot of the grid, which may be past the span's end. Long spans'
    // slots run through their chunks, and brief spans each have their own index along z.
    DEVICE u32 locate(u32 slot, SpanRecord& span) const {
        span = spans[is_brief() ? blockIdx.z : static_cast<const u32*>(pieces)[slot / chunk_tokens]];
        return is_brief() ? slot : slot - span.first_piece * chunk_tokens;
    }

    // A page holds, for each KV head, a tile of keys and then a tile of values.
    DEVICE u8* key_tile(u32 page, u32 kv_head, u32 tile_pair_bytes) const {
        return cache + (u64{page} * kv_heads + kv_head) * tile_pair_bytes;
    }
};

// The largest score before any is seen. It is finite, so that a row that is wholly masked gets
// weights of zero instead of NaN.
constexpr float no_score = -1.0e30f;

DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

#define FOR_EACH_WIDTH(define) define(64) define(128) define(256)
