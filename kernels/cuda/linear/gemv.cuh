// What gemv.cu and gemv_one.cu share.
//
// A block owns some row blocks, and each warp multiplies an equal range of their tiles. The norm's
// divisor is applied to the products, so the input is read only once.
#pragma once

#include "linear/gemv_tile.cuh"
#include "linear/input.cuh"
#include "linear/gemv_loaders.cuh"

// Those that multiply. Where one copies tiles, a seventeenth would leave other kernels too few registers.
constexpr int warps = HAS_TMA_DECODE ? 15 : 16;

#if HAS_TMA_DECODE
using TileLoader = RingLoader<warps>;
#else
using TileLoader = DirectLoader<warps>;
#endif

constexpr int threads = 32 * warps;

// Synchronises the warps that multiply, without the producer warp.
DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(threads) : "memory"); }

struct Parameters {
    LinearProducts products;
    LinearInput input;
    // The ring comes first in shared memory.
    u32 ring_bytes;
    u32 in_flight_bytes;
};

struct Shared {
    // A row for each token.
    u8* inputs;
    u32 row_bytes;
    // [token][16 warps]
    float* squares;
    // [row block + warp][token][g]: a warp's sums for rows g and g + 8 of a row block.
    float2* sums;

    DEVICE Shared(u8* memory, u32 tokens, u32 row_bytes) : inputs(memory), row_bytes(row_bytes) {
        squares = reinterpret_cast<float*>(inputs + tokens * row_bytes);
        sums = reinterpret_cast<float2*>(squares + tokens * 16);
    }
};

// Two rows of the output for one token, and the warps that have sums for them.
struct OutputPair {
    u32 token, row_block, first_warp, last_warp;
    RowPair rows;
    u8* to;

    DEVICE OutputPair(const LinearProducts& products, const MatrixSegment& segment,
                      const WarpRanges<warps>& ranges, u32 item)
        : token(item / 8 % products.tokens),
          row_block(item / 8 / products.tokens),
          first_warp(row_block * segment.matrix.k_tiles / ranges.length),
          last_warp(((row_block + 1) * segment.matrix.k_tiles - 1) / ranges.length),
          rows(products, segment, ranges.first_row_block + row_block, item % 8) {
        to = products.epilogue == Epilogue::swiglu_packed
                 ? products.next.at(token, 8 * (ranges.first_row_block + row_block)) + item % 8 * 2
                 : reinterpret_cast<u8*>(rows.output + token * products.output.stride);
        // Stops the compiler from moving this arithmetic to after the wait for the inputs.
        asm volatile("" : "+r"(token), "+r"(first_warp), "+r"(last_warp), "+l"(to));
    }

    DEVICE void write(const Parameters& p, const Shared& shared, u32 item) const {
        float upper = 0.0f, lower = 0.0f;
#pragma unroll 2
        for (u32 warp = first_warp; warp <= last_warp; ++warp) {
            const float2 partial = shared.sums[item + warp * p.products.tokens * 8];
            upper += partial.x;
            lower += partial.y;
        }
        if (p.input.norm) {
            float squares = 0.0f;
#pragma unroll
            for (int warp = 0; warp < warps; ++warp) squares += shared.squares[token * 16 + warp];
            const float factor = p.input.inverse_rms(squares);
            upper *= factor;
            lower *= factor;
        }
        if (p.products.epilogue == Epilogue::swiglu_packed)
            return rows.write_packed(to, upper, lower);
        rows.write(p.products.epilogue, reinterpret_cast<float*>(to), true, upper, lower);
    }
};
