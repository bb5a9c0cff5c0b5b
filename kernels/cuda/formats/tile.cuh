// A matrix on the card is made of tiles of 16 rows by 128 columns, each of which one warp loads and
// decodes into eight A fragments. crates/cuda/src/matmul/layout.rs is the host's side.
#pragma once

#include "formats/codebook.cuh"
#include "formats/f16.cuh"
#include "formats/scales.cuh"

constexpr int tile_rows = 16, tile_cols = 128, tile_steps = 8;

// A row block is the `k_tiles` tiles of 16 whole rows, and row blocks follow each other. Padding
// holds finite weights, so inputs must be zero past the matrix's last column.
struct DeviceMatrix {
    const u8* tiles;
    // Null, or for each padded row a factor that the tiles leave out. Apply it to the products.
    const float* row_scales;
    // Null, or the table of codebook.cuh.
    const u8* codebook;
    u32 layout;
    u32 tile_bytes;
    u32 row_blocks;
    u32 k_tiles;

    DEVICE const u8* tile(u32 row_block, u32 index) const {
        return tiles + (u64(row_block) * k_tiles + index) * tile_bytes;
    }

    DEVICE float row_scale(u32 row) const { return row_scales ? __ldg(row_scales + row) : 1.0f; }
};

// Weights in global memory. They are read once, so they bypass L1, and may be read before
// `await_inputs`.
struct InGlobal {
    const u8* address;

    DEVICE InGlobal operator+(u32 bytes) const { return {address + bytes}; }

    template <int Count>
    DEVICE void read(u32* to) const {
        if constexpr (Count == 4) {
            asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                         : "l"(address));
        } else if constexpr (Count == 1) {
            asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(to[0]) : "l"(address));
        } else {
            asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                         : "=r"(to[0]), "=r"(to[1])
                         : "l"(address));
        }
    }
};

// A tile that has been copied to shared memory as it is.
struct InShared {
    u32 address;

    DEVICE InShared operator+(u32 bytes) const { return {address + bytes}; }

    template <int Count>
    DEVICE void read(u32* to) const {
        if constexpr (Count == 4) {
            asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                         : "r"(address)
                         : "memory");
        } else if constexpr (Count == 1) {
            asm volatile("ld.shared.u32 %0, [%1];" : "=r"(to[0]) : "r"(address) : "memory");
        } else {
            asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                         : "=r"(to[0]), "=r"(to[1])
                         : "r"(address)
                         : "memory");
        }
    }
};

// Which of a row's four lanes works out a group's scale.
enum class Scaler {
    each_lane,
    // Each takes a quarter of the tile, and they trade the results. That saves instructions in a kernel
    // that decodes whole tiles, takes a few more registers, and needs the whole warp.
    one_lane,
};

// One lane's share of a tile, in registers. Every `step` must be known at compile time.
template <class CodePlanes, class ScalePlane>
struct Tile {
    using Codes = CodePlanes;
    using Scales = ScalePlane;
    static constexpr int bytes = Codes::bytes + Scales::bytes;
    Codes codes;
    Scales scales;

    DEVICE explicit Tile(const DeviceMatrix& matrix) {
        if constexpr (HasCodebook<Codes>) codes.use_table(matrix.codebook);
    }

    template <class Memory>
    DEVICE void load(Memory memory, u32 lane) {
        codes.load(memory, lane);
        scales.load(memory + Codes::bytes, lane);
    }

    // A weight of row g + 8 * half is level * scale + offset, times any row scale.
    DEVICE float scale(int step, int half) const {
        return scales.scale(step / Scales::steps, half);
    }

    DEVICE float offset(int step, int half) const {
        if constexpr (Scales::has_minima) {
            return Codes::middle * scale(step, half) - scales.minimum(step / Scales::steps, half);
        } else {
            return 0.0f;
        }
    }

    // The exact levels of columns 16 * step onward, as an A fragment.
    DEVICE void levels(int step, u32 (&a)[4]) const {
        codes.levels(step, a);
        if constexpr (Codes::excess != 0) {
#pragma unroll
            for (u32& pair : a) pair = subtract_bf16(pair, pair_of_128 + Codes::middle * 0x10001);
        }
    }

    // What `make(tile, step)` gives, for a step's scales.
    template <Scaler Who, class Make>
    DEVICE u32 from_scales(int step, Make make) const {
        if constexpr (Who == Scaler::one_lane && Scales::steps <= 2) {
            Tile own = *this;
            own.scales.start_at(threadIdx.x % 4);
            return lane_of_four(make(own, step % 2), step / 2);
        } else {
            return make(*this, step);
        }
    }

    // A scale times `factor`, as two bf16.
    template <Scaler Who>
    DEVICE u32 scale_twice(int step, int half, float factor) const {
        if constexpr (Who == Scaler::one_lane && Scales::steps == 1) {
            const u32 pair = from_scales<Who>(step & ~1, [&](const Tile& tile, int even) {
                return pack_bf16(tile.scale(even, half) * factor,
                                 tile.scale(even + 1, half) * factor);
            });
            return step % 2 ? high_twice(pair) : low_twice(pair);
        } else {
            return pack_bf16(scale(step, half) * factor, scale(step, half) * factor);
        }
    }

    // The weights of columns 16 * step onward, rounded to bf16, as an A fragment.
    template <Scaler Who = Scaler::each_lane>
    DEVICE void decode(int step, u32 (&a)[4]) const {
        // Centred levels come from raw codes with fewer shifts. They are then too small by `rest`,
        // since no bf16 is large enough to undo all of the raw factor.
        constexpr bool from_raw = Scales::has_minima && Who == Scaler::one_lane;
        constexpr float rest = from_raw ? 64 : 1;
        from_raw ? codes.raw(step, a) : levels(step, a);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int half = i % 2;
            if constexpr (from_raw) {
                const float widen = 0x1p127f / (half ? Codes::lower_gain : 1);
                a[i] = fma_bf16(a[i], bf16_twice(widen), bf16_twice(-Codes::middle / rest));
            }
            if constexpr (Scales::has_minima && !from_raw) {
                const float factor = scale(step, half), term = offset(step, half);
                a[i] = fma_bf16(a[i], pack_bf16(factor, factor), pack_bf16(term, term));
            } else if constexpr (Scales::has_minima) {
                const u32 pair = from_scales<Who>(step, [&](const Tile& tile, int at) {
                    return pack_bf16(rest * tile.scale(at, half), tile.offset(at, half));
                });
                a[i] = fma_bf16(a[i], low_twice(pair), high_twice(pair));
            } else if constexpr (Scales::bytes != 0) {
                a[i] = multiply_bf16(a[i], scale_twice<Who>(step, half, 1.0f));
            }
        }
    }

    // A cheaper `decode`, whose weights are too small by 2^`shrink`. Formats with minima do not
    // gain: without their centred levels, rounding would cost more.
    static constexpr int shrink =
        Scales::has_minima || Codes::raw_power == 0 ? 0 : -100 - Codes::raw_power;

    template <Scaler Who>
    DEVICE void decode_shrunk(int step, u32 (&a)[4]) const {
        if constexpr (shrink == 0) {
            decode<Who>(step, a);
        } else {
            codes.raw(step, a);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int gain = i % 2 ? Codes::lower_gain : 1;
                const u32 factor = scale_twice<Who>(step, i % 2, 0x1p100f / gain);
                // The zero is a power of two, so this term is exact and a weight is rounded once.
                a[i] = Codes::raw_zero == 0
                           ? multiply_bf16(a[i], factor)
                           : fma_bf16(a[i], factor, multiply_bf16(factor, minus_zero(i % 2)));
            }
        }
    }

    // The negated `raw` of level 0 in row g + 8 * half, twice.
    static DEVICE u32 minus_zero(int half) {
        return (0x8000 | Codes::raw_zero * (half ? Codes::lower_gain : 1)) * 0x00010001u;
    }
};

// The B fragments of an even step and the next, for a kernel that asks for `Order::runs`. `inputs` is
// the lane's place in step 0: for a codebook, columns 4t onward of token g; otherwise, its row for
// `ldmatrix`.
template <class Tile>
DEVICE void read_inputs(u32 (&b)[4], u32 inputs, int step) {
    if constexpr (HasCodebook<typename Tile::Codes>) {
        InShared{inputs + 32 * step}.read<2>(b);
        InShared{inputs + 32 * step + 32}.read<2>(b + 2);
    } else {
        ldmatrix(b, inputs + 32 * step);
    }
}

// Calls `body.template operator()<Tile>()`, as in `[&]<class Tile>() {...}`, for a layout's number.
// Only tiles with a codebook heed `ColumnOrder`.
template <Order ColumnOrder = Order::standard, class Body>
DEVICE void with_layout(u32 layout, Body body) {
#define LAYOUT(number, format, ...)                    \
    case number:                                       \
        body.template operator()<Tile<__VA_ARGS__>>(); \
        break;
    switch (layout) {
        LAYOUT(0, bf16, Bf16, Unscaled)
        LAYOUT(1, q4, SmallIntegers<4>, Grouped<64>)
        LAYOUT(2, q5, SplitIntegers<4, 1>, Grouped<64>)
        LAYOUT(3, q6, SplitIntegers<4, 2>, Grouped<64>)
        LAYOUT(4, q8, ByteIntegers, Grouped<32>)
        LAYOUT(5, fp8, E4m3, Unscaled)
        LAYOUT(6, fp8_block, E4m3, Wide)
        LAYOUT(7, nvfp4, E2m1, SmallFloats)
        LAYOUT(8, q4_0, SmallIntegers<4>, Grouped<32>)
        LAYOUT(9, q4_1, SmallIntegers<4>, Grouped<32, true>)
        LAYOUT(10, q5_0, SplitIntegers<4, 1>, Grouped<32>)
        LAYOUT(11, q5_1, SplitIntegers<4, 1>, Grouped<32, true>)
        LAYOUT(12, q2_k, SmallIntegers<2>, NestedWithMinima<16>)
        LAYOUT(13, q3_k, SplitIntegers<2, 1>, Nested<16>)
        LAYOUT(14, q4_k, SmallIntegers<4>, NestedWithMinima<32>)
        LAYOUT(15, q5_k, SplitIntegers<4, 1>, NestedWithMinima<32>)
        LAYOUT(16, q6_k, SplitIntegers<4, 2>, Nested<16>)
        LAYOUT(17, iq4_nl, NonLinear, Grouped<32>)
        LAYOUT(18, iq4_xs, NonLinear, Nested<32>)
        LAYOUT(19, mxfp4, E2m1, PowersOfTwo)
        LAYOUT(20, q2_0, SmallIntegers<2>, Grouped<64>)
        LAYOUT(21, q4_z, SmallIntegers<4>, Grouped<128, true>)
        LAYOUT(22, q8_z, ByteIntegers, Grouped<32, true>)
        LAYOUT(23, iq1_s, Codebook<8, 4, ColumnOrder>, OddMultiples<32>)
        LAYOUT(24, iq1_m, Codebook<8, 4, ColumnOrder>, OddMultiples<16>)
        LAYOUT(25, iq2_xxs, Codebook<8, 0, ColumnOrder>, OddMultiples<32>)
        LAYOUT(26, iq2_xs, Codebook<8, 1, ColumnOrder>, OddMultiples<16>)
        LAYOUT(27, iq2_s, Codebook<8, 2, ColumnOrder>, OddMultiples<16>)
        LAYOUT(28, iq3_xxs, Codebook<4, 0, ColumnOrder>, OddMultiples<32>)
        LAYOUT(29, iq3_s, Codebook<4, 1, ColumnOrder>, OddMultiples<32>)
        LAYOUT(30, f16, F16, Unscaled)
        default:
            __builtin_unreachable();
    }
#undef LAYOUT
}
