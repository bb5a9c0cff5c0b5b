// The code planes of a tile, and how a lane turns its codes into exact bf16 levels.
//
// A lane owns 16 quads of a tile. Quad 2s + h belongs to step s and row g + 8h, and its four bytes
// are that step's columns 2t, 2t + 8, 2t + 1, 2t + 9, where g = lane / 4 and t = lane % 4. A plane
// of B bits packs 8 / B successive quads into a word, the first in each byte's lowest bits.
#pragma once

#include "common.cuh"

// Loads `Count` words of one of `Owners` owners. They are stored in pieces of 16 bytes (8 if that
// does not divide), piece after piece, so that a warp's loads are contiguous.
template <int Owners, int Count, class Memory>
DEVICE void load_words(u32* words, Memory memory, u32 owner) {
    constexpr int piece = Count % 4 == 0 ? 4 : 2;
#pragma unroll
    for (int i = 0; i < Count; i += piece) {
        (memory + (4 * piece * owner + 4 * Owners * i)).template read<piece>(words + i);
    }
}

// The lane's number, read anew. What follows from it is then not hoisted out of a kernel's loop, where
// each layout's offsets would take registers from all the others.
DEVICE u32 fresh_lane() {
    u32 lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

// (word & mask) | bits, which the compiler would make two instructions of.
DEVICE u32 mask_or(u32 word, u32 mask, u32 bits) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}

// Like `__byte_perm`, but a selector of 8 or more gives eight copies of that byte's top bit.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

DEVICE u32 multiply_bf16(u32 a, u32 b) { return fma_bf16(a, b, 0x80008000); }

DEVICE u32 subtract_bf16(u32 a, u32 b) { return fma_bf16(b, 0xbf80bf80, a); }

// For a constant that bf16 holds exactly.
DEVICE u32 bf16_twice(float value) { return (__float_as_uint(value) >> 16) * 0x00010001; }

// One half of a pair, twice. An instruction on pairs does this to its operands for free.
DEVICE u32 low_twice(u32 pair) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    return pair;
}

DEVICE u32 high_twice(u32 pair) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    return pair;
}

// The value of lane `index` among this lane's four. Unlike `__shfl_sync`, like calls are merged.
DEVICE u32 lane_of_four(u32 value, int index) {
    asm("shfl.sync.idx.b32 %0, %0, %1, 0x1c1f, 0xffffffff;" : "+r"(value) : "r"(index));
    return value;
}

DEVICE float power_of_two(int power) { return __uint_as_float((127 + power) << 23); }

// Two bf16 of 128. With n in its seven low bits, each is exactly 128 + n.
constexpr u32 pair_of_128 = 0x43004300;

template <int Bits>
struct Plane {
    static constexpr int bytes = 256 * Bits;
    u32 words[2 * Bits];

    template <class Memory>
    DEVICE void load(Memory memory, u32 lane) {
        load_words<32, 2 * Bits>(words, memory, lane);
    }

    // The word of a quad, shifted so that its fields begin at bit `to` of each byte.
    DEVICE u32 quad(int index, int to = 0) const {
        const int from = index % (8 / Bits) * Bits;
        const u32 word = words[index / (8 / Bits)];
        return from >= to ? word >> (from - to) : word << (to - from);
    }
};

// Each type of codes can fill an mma A fragment in two ways.
//
// `levels(step, a)` gives level + `excess`. An unsigned integer's level counts from the middle of
// its range, whatever its format's zero point.
//
// `raw(step, a)` is cheaper: it only moves a code's bits to the bottom of a bf16. The bf16 patterns
// 0 to 255 are evenly spaced, so an integer n there means n * 2^-133. The result is (level +
// `raw_zero`) * 2^`raw_power` in row g, and `lower_gain` times as much in row g + 8. The caller
// undoes those factors.
//
// Codes whose levels are whole multiples of a `unit` also have `integers(step, half)`, which gives a
// quad as four bytes for the integer tensor cores. If `is_signed`, each is level / `unit`. Otherwise it
// is what `raw` has in its low byte.

template <class Codes>
concept HasIntegers = requires(Codes codes) { codes.integers(0, 0); };

// The constants of `raw` for integer codes, and then for small floats.
template <int Zero, int LowerGain = 1>
struct RawIntegers {
    static constexpr int raw_zero = Zero, raw_power = -133, lower_gain = LowerGain;
    static constexpr float unit = 1.0f;
};

template <int Power>
struct RawFloats {
    static constexpr int raw_zero = 0, raw_power = Power, lower_gain = 1;
};

// Integers of two or four bits.
template <int Bits>
struct SmallIntegers : Plane<Bits>, RawIntegers<1 << (Bits - 1), 1 << Bits> {
    static constexpr int middle = 1 << (Bits - 1), excess = 128 + middle;
    static constexpr u32 mask = ((1 << Bits) - 1) * 0x00010001;
    static constexpr bool is_signed = false;

    DEVICE u32 integers(int step, int half) const {
        return this->quad(2 * step) & mask * 0x101 << half * Bits;
    }

    DEVICE void levels(int step, u32 (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 word = this->quad(2 * step + i % 2) >> (i / 2 * 8);
            a[i] = mask_or(word, mask, pair_of_128);
        }
    }

    DEVICE void raw(int step, u32 (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            a[i] = this->quad(2 * step) >> (i / 2 * 8) & mask << (i % 2 * Bits);
        }
    }
};

// Integers of three, five or six bits, in two planes.
template <int Low, int High>
struct SplitIntegers : RawIntegers<1 << (Low + High - 1)> {
    static constexpr int bytes = 256 * (Low + High);
    static constexpr int middle = 1 << (Low + High - 1), excess = 128 + middle;
    static constexpr bool is_signed = false;
    Plane<Low> low;
    Plane<High> high;

    template <class Memory>
    DEVICE void load(Memory memory, u32 lane) {
        low.load(memory, lane);
        high.load(memory + Plane<Low>::bytes, lane);
    }

    DEVICE void levels(int step, u32 (&a)[4]) const { spread(step, pair_of_128, a); }

    DEVICE void raw(int step, u32 (&a)[4]) const { spread(step, 0, a); }

    DEVICE u32 integers(int step, int half) const {
        constexpr u32 low_mask = ((1 << Low) - 1) * 0x01010101;
        constexpr u32 high_mask = ((1 << High) - 1) * 0x01010101 << Low;
        const int quad = 2 * step + half;
        return mask_or(low.quad(quad), low_mask, high.quad(quad, Low) & high_mask);
    }

    // Makes each code the low byte of a bf16 whose high byte is byte 1 of `top`.
    DEVICE void spread(int step, u32 top, u32 (&a)[4]) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 codes = integers(step, half);
            a[half] = __byte_perm(codes, top, 0x5250);
            a[half + 2] = __byte_perm(codes, top, 0x5351);
        }
    }
};

// Bytes 0 and 2 as signed numbers. The low seven bits make 128 + n, and the sign bit decides
// whether 128 or 256 is subtracted.
DEVICE u32 signed_bytes(u32 word) {
    return subtract_bf16(mask_or(word, 0x007f007f, pair_of_128),
                         mask_or(word, 0x00800080, pair_of_128));
}

DEVICE u32 biased_bytes(u32 word) { return (word ^ 0x00800080) & 0x00ff00ff; }

// Two's complement bytes.
struct ByteIntegers : Plane<8>, RawIntegers<128> {
    static constexpr int middle = 128, excess = 0;
    static constexpr bool is_signed = true;

    DEVICE u32 integers(int step, int half) const { return words[2 * step + half]; }

    DEVICE void levels(int step, u32 (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = signed_bytes(words[2 * step + i % 2] >> (i / 2 * 8));
    }

    DEVICE void raw(int step, u32 (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = biased_bytes(words[2 * step + i % 2] >> (i / 2 * 8));
    }
};

// GGUF's sixteen non-linear levels.
struct NonLinear : Plane<4>, RawIntegers<128> {
    static constexpr int middle = 0, excess = 0;
    static constexpr bool is_signed = true;

    // The levels of the four low nibbles, as bytes.
    static DEVICE u32 look_up(u32 nibbles) {
        const u32 negative = __byte_perm(0xbfad9881, 0xf6eaddcf, nibbles);
        const u32 positive = __byte_perm(0x26190d01, 0x71594535, nibbles);
        return permute(negative, positive, mask_or(nibbles >> 1, 0x4444, 0x3210));
    }

    DEVICE u32 integers(int step, int half) const {
        return __byte_perm(look_up(words[step]), look_up(words[step] >> 16), 0x6420 + 0x1111 * half);
    }

    DEVICE void levels(int step, u32 (&a)[4]) const {
        const u32 even = look_up(words[step]), odd = look_up(words[step] >> 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = signed_bytes(__byte_perm(even, odd, 0x400 + 0x101 * i));
    }

    DEVICE void raw(int step, u32 (&a)[4]) const {
        const u32 even = look_up(words[step]), odd = look_up(words[step] >> 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = biased_bytes(__byte_perm(even, odd, 0x400 + 0x101 * i));
    }
};

// A small float's bits, put at the bottom of a bf16's exponent, are its value times a power of two.
struct E2m1 : Plane<4>, RawFloats<-126> {
    static constexpr int middle = 0, excess = 0;

    DEVICE void levels(int step, u32 (&a)[4]) const {
        raw(step, a);
#pragma unroll
        for (u32& pair : a) pair = multiply_bf16(pair, 0x7e807e80);
    }

    DEVICE void raw(int step, u32 (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            // One product makes two copies of a nibble: for the sign, and for the magnitude.
            const u32 nibbles = words[step] >> (i / 2 * 8) & 0x000f000f << (i % 2 * 4);
            a[i] = nibbles * (0x1040 >> (i % 2 * 4)) & 0x81c081c0;
        }
    }
};

struct E4m3 : Plane<8>, RawFloats<-120> {
    static constexpr int middle = 0, excess = 0;

    DEVICE void levels(int step, u32 (&a)[4]) const {
        raw(step, a);
#pragma unroll
        for (u32& pair : a) pair = multiply_bf16(pair, 0x7b807b80);
    }

    DEVICE void raw(int step, u32 (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 word = words[2 * step + i % 2] << (i < 2 ? 8 : 0);
            a[i] = mask_or(word >> 4, 0x07f007f0, word & 0x80008000);
        }
    }
};

// Stored as the fragments themselves.
struct Bf16 : RawFloats<0> {
    static constexpr int bytes = 4096, middle = 0, excess = 0;
    u32 words[32];

    template <class Memory>
    DEVICE void load(Memory memory, u32 lane) {
        load_words<32, 32>(words, memory, lane);
    }

    DEVICE void levels(int step, u32 (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = words[4 * step + i];
    }

    DEVICE void raw(int step, u32 (&a)[4]) const { levels(step, a); }
};
