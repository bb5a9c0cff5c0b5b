// Rounds weights and inputs to INT8, with a scale for each row of a group of one or two tiles.
//
// A few of a model's inputs are far larger than the rest, and would leave those only a few levels.
// So both factors are first rotated: each column gets a fixed random sign, and a Hadamard transform
// then spreads it over its group. The two rotations cancel in the product, but for a constant factor.
// tests/benches/narrow_inputs.py does the same in PyTorch.
#pragma once

#include "narrow/byte_tile.cuh"

// Column c of a tile is negated if word c / 2 % 4 has bit 15 - c / 8 of its half c % 2. Without the signs, a
// row's mean would all go to one column. They are the first digits of pi's fraction.
DEVICE u32 column_signs(u32 word) {
    return word == 0 ? 0x243f6a88 : word == 1 ? 0x85a308d3 : word == 2 ? 0x13198a2e : 0x03707344;
}

// One stage of a Hadamard transform.
DEVICE void butterflies(float (&x)[16], int distance) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        if (i & distance) continue;
        const float first = x[i], second = x[i + distance];
        x[i] = first + second, x[i + distance] = first - second;
    }
}

// Transforms 16 values, and returns the largest magnitude among the results.
DEVICE float transform(float (&x)[16]) {
    butterflies(x, 1), butterflies(x, 2), butterflies(x, 4);
    // The larger of a sum and a difference costs an addition, which is quicker than a comparison.
    float peak = fabsf(x[0]) + fabsf(x[8]);
#pragma unroll
    for (int i = 1; i < 8; ++i) peak = fmaxf(peak, fabsf(x[i]) + fabsf(x[i + 8]));
    butterflies(x, 8);
    return peak;
}

struct Int8Scale {
    float value, inverse;

    DEVICE explicit Int8Scale(float peak)
        : value(fmaxf(peak * (1.0f / 127.0f), 0x1p-100f)), inverse(__fdividef(1.0f, value)) {}

    DEVICE u32 pack(float a, float b, float c, float d) const {
        // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low byte.
        const auto round = [&](float x) { return __float_as_uint(fmaf(x, inverse, 0x1.8p23f)); };
        return __byte_perm(__byte_perm(round(a), round(b), 0x40),
                           __byte_perm(round(c), round(d), 0x40), 0x5410);
    }
};

// Neighbouring lanes have a token's columns of one group, and each has one step of them in `x`.
// Returns the scale.
template <int Tiles>
DEVICE float inputs_to_int8(float (&x)[16], uint4& codes) {
    const u32 step = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const u32 signs = column_signs(i / 2 % 4) << (i % 2 ? 0 : 16) << i / 8;
        x[i] = __uint_as_float(__float_as_uint(x[i]) ^ signs << 2 * step & 0x80000000);
    }
#pragma unroll
    for (int distance = 1; distance < 8 * Tiles; distance *= 2) {
        const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
#pragma unroll
        for (float& value : x) value = fmaf(value, sign, __shfl_xor_sync(all_lanes, value, distance));
    }
    const Int8Scale scale(warp_max<8 * Tiles>(transform(x)));
    const auto quad = [&](int i) { return scale.pack(x[i], x[i + 8], x[i + 1], x[i + 9]); };
    codes = {quad(0), quad(2), quad(4), quad(6)};
    // A NaN or an infinity has reached every column. INT8 has neither, so the scale passes it on.
    return fmaf(x[0], 0.0f, scale.value) * (1.0f / (Tiles * tile_cols));
}

// The largest tile that `decode_quantised` takes: all but those of 16-bit floats.
constexpr u32 max_quantised_tile_bytes = 2304;

// A warp decodes the tile at `memory`, of any quantised format. Row scales stay out.
template <class Memory>
DEVICE void decode_quantised(const DeviceMatrix& matrix, Memory memory, u32 (&to)[tile_steps][4]) {
    with_layout(matrix.layout, [&]<class Tile>() {
        if constexpr (Tile::bytes <= max_quantised_tile_bytes) {
            Tile tile(matrix);
            tile.load(memory, fresh_lane());
#pragma unroll
            for (int step = 0; step < tile_steps; ++step) tile.decode(step, to[step]);
        } else {
            __builtin_unreachable();
        }
    });
}

// Each eight columns of a tile of weights, a run, lie in four lanes. So the tensor cores transform
// them, and this is their matrix with the columns' signs, as a B fragment.
class RunTransform {
    u32 hadamard, signs;

public:
    DEVICE RunTransform() {
        const u32 lane = fresh_lane(), g = lane / 4, t = lane % 4;
        hadamard = 0x3f803f80 | __popc(2 * t & g) % 2 << 15 | __popc((2 * t + 1) & g) << 31;
        signs = column_signs(t);
        // Otherwise the compiler chooses among four constants for each run.
        asm("" : "+r"(signs));
    }

    DEVICE u32 of(int run) const { return hadamard ^ signs << run & 0x80008000; }
};

// Ends the transform of a tile whose runs have had theirs, and rounds it. `x[i][run]` is value i of
// a run's fragment c. `share` turns the peaks of a lane's two rows into those of the whole group.
template <class Share>
DEVICE ByteTile runs_to_int8(float (&x)[4][16], Share share) {
    float2 peaks = {warp_max<4>(fmaxf(transform(x[0]), transform(x[1]))),
                    warp_max<4>(fmaxf(transform(x[2]), transform(x[3])))};
    share(peaks);
    ByteTile tile;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float *even = x[2 * half], *odd = x[2 * half + 1];
        const Int8Scale scale(half ? peaks.y : peaks.x);
        tile.scales[half] = scale.value;
#pragma unroll
        for (int run = 0; run < 16; run += 2) {
            tile.words[run + half] = scale.pack(even[run], even[run + 1], odd[run], odd[run + 1]);
        }
    }
    return tile;
}

// The tile at `memory`, as a group of its own.
template <class Memory>
DEVICE ByteTile weights_to_int8(const DeviceMatrix& matrix, Memory memory) {
    u32 decoded[tile_steps][4];
    decode_quantised(matrix, memory, decoded);
    const RunTransform runs;
    float x[4][16];
#pragma unroll
    for (int run = 0; run < 16; ++run) {
        const u32* a = decoded[run / 2] + run % 2 * 2;
        asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 "
            "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
            : "=f"(x[0][run]), "=f"(x[1][run]), "=f"(x[2][run]), "=f"(x[3][run])
            : "r"(a[0]), "r"(a[1]), "r"(runs.of(run)), "f"(0.0f));
    }
    return runs_to_int8(x, [](float2&) {});
}
