// The code planes of the IQ1, IQ2 and IQ3 formats, whose levels come from a codebook.
//
// One look-up gives a run of four neighbouring columns, so here lane 4g + t owns columns 4t to 4t + 3
// of each step, in rows g and g + 8. Run 2s + h belongs to step s and row g + 8h. Where an entry is
// eight columns wide, two lanes share its index and each reads half of it.
//
// The table is read through L1. A copy in shared memory is at most a tenth faster, and only for the
// largest tables, and every kernel would have to find room for it.
#pragma once

#include "formats/codes.cuh"

// How a lane's four columns of a step are chosen.
enum class Order {
    // As the tensor cores have them. A codebook's runs are shuffled into this order.
    standard,
    // In runs. The kernel makes up for it when it reads the inputs, which saves the shuffles.
    runs,
};

// Three planes: each index's low byte, its `HighBits` more, and each column's sign.
//
// The table holds a byte for each column, which counts eighths. `raw` puts it at the bottom of a
// bf16, under its sign, so a level is an eighth of what the file means. IQ1 has no plane of signs,
// and so many entries that its table has only a nibble for each column.
template <int Width, int HighBits, Order ColumnOrder>
struct Codebook : RawFloats<-127> {
    static constexpr bool has_signs = HighBits < 4;
    static constexpr int owners = 128 / Width, middle = 0, excess = 0;
    static constexpr int low_bytes = 16 * owners, high_bytes = 2 * HighBits * owners;
    static constexpr int bytes = low_bytes + high_bytes + (has_signs ? 256 : 0);
    static constexpr int entry_bytes = has_signs ? Width : Width / 2;
    static constexpr Order order = ColumnOrder;
    static constexpr bool is_signed = true;
    static constexpr float unit = 1.0f / 64;

    const u8* table;
    u32 own_lane;
    // Byte b of word w is run 4w + b.
    u32 low[4];
    // The same byte has that run's field, after those of earlier words and of an earlier owner.
    u32 high[2];
    // Byte c of word w has column c of run 8w + i in bit 7 - i.
    u32 signs[2];

    DEVICE void use_table(const u8* codebook) {
        own_lane = order == Order::standard ? fresh_lane() : threadIdx.x % 32;
        table = codebook + (Width == 8 ? own_lane % 2 * entry_bytes / 2 : 0);
    }

    template <class Memory>
    DEVICE void load(Memory memory, u32 lane) {
        const u32 owner = lane / (Width / 4);
        load_words<owners, 4>(low, memory, owner);
        if constexpr (HighBits == 1) {
            (memory + (low_bytes + owner / 2 * 4)).template read<1>(high);
        } else if constexpr (HighBits > 1) {
            (memory + (low_bytes + owner * 2 * HighBits)).template read<HighBits / 2>(high);
        }
        if constexpr (has_signs) load_words<32, 2>(signs, memory + (low_bytes + high_bytes), lane);
    }

    DEVICE u32 index(int run) const {
        const int word = run / 4, first = word * HighBits;
        u32 tops = 0;
        if constexpr (HighBits > 0) {
            const u32 earlier = HighBits == 1 ? own_lane / (Width / 4) % 2 * 4 : 0;
            tops = high[first / 8] >> earlier >> first % 8 & ((1 << HighBits) - 1) * 0x01010101;
        }
        return permute(low[word], tops, 0xcc40 + 0x11 * (run % 4));
    }

    // A run's four magnitudes. IQ1's have their signs too: `negative` holds its -9, -7 and -1.
    DEVICE u32 look_up(int run, u32 negative = 0x818789) const {
        // One instruction, where the compiler's own sum of 64 bits would take three.
        const u8* entry;
        asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(entry) : "r"(index(run)), "n"(entry_bytes), "l"(table));
        if constexpr (has_signs) return __ldg(reinterpret_cast<const u32*>(entry));
        return permute(0x01000000 | negative, 0x0907, __ldg(reinterpret_cast<const u16*>(entry)));
    }

    // The signs of a run, each at the top of a byte.
    DEVICE u32 sign_bits(int run) const {
        return has_signs ? signs[run / 8] << run % 8 & 0x80808080 : 0;
    }

    // A run, in place of a quad. No magnitude is zero, so negating one carries nothing into the next.
    DEVICE u32 integers(int step, int half) const {
        const int run = 2 * step + half;
        const u32 negated = has_signs ? signs[run / 8] >> (7 - run % 8) & 0x01010101 : 0;
        return (look_up(run, 0xfff9f7) ^ negated * 0xff) + negated;
    }

    // Two bytes of sign and magnitude, each chosen twice, as two bf16.
    static DEVICE u32 pair(u32 first, u32 second, u32 selectors) {
        return permute(first, second, selectors) & 0x807f807f;
    }

    DEVICE void raw(int step, u32 (&a)[4]) const {
        const int run = 2 * step;
        if constexpr (order == Order::runs) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32 levels = look_up(run + i % 2);
                a[i] = has_signs ? permute(levels, sign_bits(run + i % 2), i < 2 ? 0x5140 : 0x7362)
                                 : pair(levels, 0, i < 2 ? 0x1100 : 0x3322);
            }
        } else {
            // Lane t wants half t % 2 of the runs of lanes t / 2 and t / 2 + 2. In each of two rounds,
            // a lane sends one half of both its rows: lanes 0 and 1 begin with the first.
            const u32 upper = look_up(run) | sign_bits(run);
            const u32 lower = look_up(run + 1) | sign_bits(run + 1);
            const u32 t = own_lane % 4, from = t / 2 + t % 2 * 2;
            const u32 halves = t < 2 ? 0x5410 : 0x7632, swap = t % 2 * 0x4444;
            const u32 first = __shfl_sync(all_lanes, permute(upper, lower, halves), from, 4);
            const u32 second =
                __shfl_sync(all_lanes, permute(upper, lower, halves ^ 0x2222), from ^ 2, 4);
#pragma unroll
            for (int i = 0; i < 4; ++i) a[i] = pair(first, second, 0x1100 + 0x2222 * i ^ swap);
        }
    }

    DEVICE void levels(int step, u32 (&a)[4]) const {
        raw(step, a);
#pragma unroll
        for (u32& pair : a) pair = multiply_bf16(pair, 0x7f007f00);
    }
};

template <class Codes>
concept HasCodebook = requires(Codes codes) { codes.table; };
