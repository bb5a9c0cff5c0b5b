// One tile times one token, on the integer tensor cores, which take codes almost as they are stored.
//
// Each quarter of a tile's inputs becomes 16-bit multiples of a unit of its own, which is finer than
// bf16. The eight columns of an mma hold the high and the low digits of the four quarters, each with
// zeros outside its quarter. So lane t ends up with the products of quarter t alone, and a row's four
// lanes share out the scales, where they would otherwise all repeat them.
#pragma once

#include "linear/gemv_tile.cuh"

// The inputs of one tile in shared memory: two words of digits for each lane, and a `Quarter` for each
// quarter. For a tile of floats they are plain bf16, as gemv_tile.cuh has them.
constexpr u32 digit_bytes = 2 * tile_cols, token_tile_bytes = digit_bytes + 64;

struct alignas(16) Quarter {
    float unit;
    // Of the inputs, for zero points and minima: all 32, and those of each step.
    float sum, step_sums[2];
};

enum class TokenForm { digits, digits_in_runs, bf16 };

DEVICE TokenForm token_form(const DeviceMatrix& matrix) {
    bool is_float;
    with_layout(matrix.layout,
                [&]<class Tile>() { is_float = !HasIntegers<typename Tile::Codes>; });
    if (is_float) return TokenForm::bf16;
    return matrix.codebook ? TokenForm::digits_in_runs : TokenForm::digits;
}

// A thread prepares a piece of eight inputs: four from this column on, and four from eight later.
DEVICE u32 piece_column(u32 piece) { return piece / 2 * 16 + piece % 2 * 4; }

// A whole warp calls this, with successive pieces. One that is not `wanted` is not stored.
DEVICE void store_piece(u8* inputs, TokenForm form, u32 piece, bool wanted, float4 left,
                        float4 right) {
    u8* tile = inputs + piece / 16 * token_tile_bytes;
    const u32 step = piece / 2 % tile_steps, odd = piece % 2;
    const float x[8] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
    if (form == TokenForm::bf16) {
        const float gain = power_of_two(input_power);
        u32* to = reinterpret_cast<u32*>(tile) + 8 * step + 2 * odd;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (wanted) to[i / 2 * 4 + i % 2] = pack_bf16(gain * x[2 * i], gain * x[2 * i + 1]);
        }
        return;
    }

    float peak = 0x1p-100f;
#pragma unroll
    for (float value : x) peak = fmaxf(peak, fabsf(value));
    peak = warp_max<4>(peak);
    const float step_sum = warp_sum<2>(((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])));
    const float other_sum = __shfl_xor_sync(all_lanes, step_sum, 2), sum = step_sum + other_sum;

    // The sum rounds a value into its low 16 bits. Its 128 lets the low digit be signed too.
    constexpr float most = 127 * 256, rounder = 0x1.8p23f + 128;
    const float inverse = __fdividef(most, peak);
    u32 bits[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) bits[i] = __float_as_uint(fmaf(x[i], inverse, rounder));
    const auto store_quad = [&](u32 t, u32 a, u32 b, u32 c, u32 d) {
        const u32 first = __byte_perm(a, b, 0x5140), second = __byte_perm(c, d, 0x5140);
        u32* to = reinterpret_cast<u32*>(tile) + step / 2 * 16 + 2 * t + step % 2;
        to[0] = __byte_perm(first, second, 0x7632);
        to[8] = __byte_perm(first, second, 0x5410) ^ 0x80808080;
    };
    if (!wanted) return;
    if (form == TokenForm::digits_in_runs) {
        store_quad(odd, bits[0], bits[1], bits[2], bits[3]);
        store_quad(odd + 2, bits[4], bits[5], bits[6], bits[7]);
    } else {
        store_quad(2 * odd, bits[0], bits[4], bits[1], bits[5]);
        store_quad(2 * odd + 1, bits[2], bits[6], bits[3], bits[7]);
    }
    // The peak passes over a NaN, so the unit takes it from the sum.
    const Quarter quarter = {fmaf(0.0f, sum, peak / most), sum, {step_sum, other_sum}};
    if (piece % 4 == 0) reinterpret_cast<Quarter*>(tile + digit_bytes)[step / 2] = quarter;
}

// c (16 x 8) += a (16 x 16) * b (16 x 8), in bytes. A lane holds columns 4t to 4t + 3 of rows g and
// g + 8 of a, and those rows of column g of b.
template <bool Signed>
DEVICE void mma_bytes(int (&c)[4], u32 upper, u32 lower, u32 b) {
#define MMA(type)                                                                             \
    asm("mma.sync.aligned.m16n8k16.row.col.s32." type ".s8.s32 "                              \
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                                 \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(upper), "r"(lower), "r"(b))
    if constexpr (Signed) MMA("s8"); else MMA("u8");
#undef MMA
}

// Two of those at once.
template <bool Signed>
DEVICE void mma_bytes(int (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(type)                                                                             \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 "                              \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (Signed) MMA("s8"); else MMA("u8");
#undef MMA
}

// One lane's share of the sums of rows g and g + 8.
template <class Tile>
class TokenSums {
    using Codes = Tile::Codes;
    using Scales = Tile::Scales;

    float sums[4] = {};
    // For each quarter, its B fragment. A lane reads one of them, and the rest stay zero.
    u32 digits[4][2] = {};

    DEVICE void add_integers(const Tile& tile, u32 inputs, u32 lane) {
        constexpr int groups = Scales::steps == 1 ? 2 : 1;
        int c[groups][4] = {};
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
            u32(&b)[2] = digits[quarter];
            asm volatile(
                "{ .reg .pred own; setp.eq.u32 own, %3, %4; @own ld.shared.v2.u32 {%0, %1}, [%2]; }"
                : "+r"(b[0]), "+r"(b[1])
                : "r"(inputs + 8 * lane), "r"(lane / 8), "r"(quarter)
                : "memory");
            u32 a[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) a[i] = tile.codes.integers(2 * quarter + i / 2, i % 2);
            if constexpr (groups == 1) {
                mma_bytes<Codes::is_signed>(c[0], a, b);
            } else {
                mma_bytes<Codes::is_signed>(c[0], a[0], a[1], b[0]);
                mma_bytes<Codes::is_signed>(c[1], a[2], a[3], b[1]);
            }
        }

        u32 words[4];
        InShared{inputs + digit_bytes + lane % 4 * 16}.read<2 * groups>(words);
        const float unit = __uint_as_float(words[0]);
        Scales scales = tile.scales;
        scales.start_at(lane % 4);
#pragma unroll
        for (int i = 0; i < 2 * groups; ++i) {
            const int group = i / 2, half = i % 2, gain = half ? Codes::lower_gain : 1;
            const float minus_sum = -gain * __uint_as_float(words[groups + group]);
            float product = unit * (256 * c[group][2 * half] + c[group][2 * half + 1]);
            if constexpr (Scales::has_minima) {
                // A minimum counts from the lowest code, which two's complement has at -128.
                if (Codes::is_signed) product = fmaf(-Codes::middle, minus_sum, product);
                sums[half] = fmaf(scales.minimum(group, half), minus_sum, sums[half]);
            } else if constexpr (!Codes::is_signed) {
                product = fmaf(Codes::raw_zero, minus_sum, product);
            }
            sums[half] = fmaf(scales.scale(group, half), product, sums[half]);
        }
    }

public:
    // `inputs` is the address of this tile's.
    DEVICE void add(const Tile& tile, u32 inputs, u32 lane) {
        if constexpr (HasIntegers<Codes>) {
            add_integers(tile, inputs, lane);
        } else {
            multiply(tile, inputs + lane / 8 * 16, sums);
        }
    }

    // The products of rows g and g + 8, in each of their lanes. The sums begin again.
    DEVICE float2 take() {
        float2 rows;
        if constexpr (HasIntegers<Codes>) {
            rows = {warp_sum<4>(sums[0]) * Codes::unit,
                    warp_sum<4>(sums[1]) * (Codes::unit / Codes::lower_gain)};
        } else {
            rows = {sums[0] * sum_factor<Tile>(0), sums[2] * sum_factor<Tile>(1)};
        }
        sums[0] = sums[1] = sums[2] = sums[3] = 0.0f;
        return rows;
    }
};
