// What every Linear kernel multiplies by, and what it does with the products.
#pragma once

#include "formats/tile.cuh"
#include "linear/panels.cuh"

constexpr int most_segments = 4;

enum class Finish : u32 {
    store,
    add,
    // Each strip is eight rows of gate over eight of up.
    swiglu,
    // The same, written as the next Linear's panels.
    handed_on,
};

// One matrix, and the blocks of the grid that work on it.
struct Segment {
    Packed matrix;
    // Null, or a value for each padded row.
    const float* bias;
    u32 first_column;
    u32 columns;
    u32 first_block;
    u32 blocks;
    // See schedule.cuh.
    u32 whole_patches;
    u32 block_tiles;
};

struct Products {
    // Unused ones begin past the last block.
    Segment segments[most_segments];
    View output;
    Panels next;
    Finish finish;
    u32 tokens;

    DEVICE const Segment& own_segment() const {
        u32 index = 0;
#pragma unroll
        for (int i = 1; i < most_segments; ++i) index += blockIdx.x >= segments[i].first_block;
        return segments[index];
    }
};

// Predicated by hand: the compiler would put a branch around each of a patch's many stores.
DEVICE void store_if(bool on, float* to, float value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(u32(on)),
        "l"(to), "f"(value));
}

// Nothing else adds to the value; a reduction just need not wait for a load.
DEVICE void add_if(bool on, float* to, float value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(u32(on)),
        "l"(to), "f"(value));
}

// Finishes rows g and g + 8 of a strip, for any token.
struct RowPair {
    float* output;
    float scales[2], biases[2];
    bool present[2];

    DEVICE RowPair(const Products& products, const Segment& segment, u32 strip, u32 g) {
        const bool paired = products.finish >= Finish::swiglu;
        const u32 column = strip * (paired ? 8 : tile_rows) + g;
        output = products.output.first + segment.first_column + column;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 row = strip * tile_rows + 8 * half + g;
            present[half] = (paired ? column : row) < segment.columns;
            scales[half] = present[half] ? segment.matrix.row_scale(row) : 0.0f;
            biases[half] = present[half] && segment.bias ? __ldg(segment.bias + row) : 0.0f;
        }
    }

    DEVICE float swiglu(float gate, float up) const {
        return silu(fmaf(gate, scales[0], biases[0])) * fmaf(up, scales[1], biases[1]);
    }

    // `to` is this column's place in a panel.
    DEVICE void hand_on(u8* to, float gate, float up) const {
        *reinterpret_cast<u16*>(to) = pack_bf16(swiglu(gate, up), 0.0f);
    }

    // `to` is `output` plus the token's row. Nothing is written unless the token is `wanted`.
    DEVICE void write(Finish finish, float* to, bool wanted, float upper, float lower) const {
        const float values[2] = {fmaf(upper, scales[0], biases[0]),
                                 fmaf(lower, scales[1], biases[1])};
        if (finish == Finish::swiglu) {
            return store_if(wanted && present[0], to, swiglu(upper, lower));
        }
#pragma unroll
        for (int half = 0; half < 2; ++half, to += 8) {
            const bool on = wanted && present[half];
            if (finish == Finish::store) store_if(on, to, values[half]);
            if (finish == Finish::add) add_if(on, to, values[half]);
        }
    }
};

// Asks for weights to be brought into L2. Without dependent launch there is no use for it, since
// kernels do not overlap.
DEVICE void prefetch_weights(const u8* first, u32 bytes) {
#if HAS_DEPENDENT_LAUNCH
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}
