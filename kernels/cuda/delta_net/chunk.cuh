// The chunked form, for prefill spans. With a row per token of the chunk, the state S as
// the chunk finds it, and g the running sum of the decays' logarithms:
//
//   A[t][j] = beta[t] exp(g[t] - g[j]) k[t]·k[j]   for j < t
//   P[t][j] = exp(g[t] - g[j]) q[t]·k[j]               for j ≤ t
//   U = (I + A)⁻¹ diag(beta) (V - diag(exp g) K Sᵀ)
//   O = diag(exp g) Q Sᵀ + P U
//   S = exp(g[last]) S + Uᵀ diag(exp(g[last] - g)) K
//
// Only the last three lines are serial. `convolve` and `solve` prepare them for all chunks at once,
// `scan` runs them, and `epilogue` applies the gated norm. Tokens past a span's end have a beta of
// zero and no decay, so they change nothing.
#pragma once

#include "delta_net/delta_net.cuh"

namespace delta {

constexpr int tile_columns = 64;

// Half-precision rows, in 16-byte pieces that are shuffled so that `ldmatrix` meets no bank twice.
// Memory holds them as shared memory will.
template <int Columns>
struct Tile {
    uint4 pieces[chunk_tokens * Columns / 8];

    DEVICE static u32 place(u32 row, u32 piece) {
        return row * (Columns / 8) + (piece ^ (row * Columns / 64 % (Columns / 8)));
    }

    DEVICE uint4& piece(u32 row, u32 index) { return pieces[place(row, index)]; }

    DEVICE u16* at(u32 row, u32 column) {
        return reinterpret_cast<u16*>(&piece(row, column / 8)) + column % 8;
    }
};

// One head's queries, keys or values in one chunk.
template <int Width>
struct Head {
    Tile<tile_columns> tiles[Width / tile_columns];

    DEVICE uint4& piece(u32 row, u32 index) { return tiles[index / 8].piece(row, index % 8); }
};

struct Solved {
    Tile<chunk_tokens> inverse;   // (I + A)⁻¹ diag(beta)
    Tile<chunk_tokens> scores;    // P
    float alpha[chunk_tokens];    // exp(g)
    float lasting[chunk_tokens];  // exp(g[last] - g)
};

template <int Width>
DEVICE Head<Width>& convolved(const Parameters& p, u32 chunk, u32 part, u32 index) {
    const u64 place = u64(chunk) * (2 * p.key_heads + p.value_heads) + part * p.key_heads + index;
    return reinterpret_cast<Head<Width>*>(p.convolved)[place];
}

DEVICE Solved& solved(const Parameters& p, u32 chunk, u32 head) {
    return static_cast<Solved*>(p.solved)[u64(chunk) * p.value_heads + head];
}

// The scan writes O in bf16 over the tile of V that it has used up, four values to a lane. This is
// where a token's `column` then is, in 16-bit values from the start of the head.
DEVICE u32 readout_place(u32 token, u32 column) {
    const u32 within = (column & 48) | (column & 6) << 1 | (column & 8) >> 2 | (column & 1);
    return (column / tile_columns * chunk_tokens + token) * tile_columns + within;
}

// A chunk's place in its span. The span's drafts are left to decode.cu, so a chunk may be empty.
struct Chunk {
    SpanRecord span;
    u32 offset, row, length;

    DEVICE Chunk(const Parameters& p, u32 index) : span(p.spans[p.chunks[index]]) {
        span.length = span.committed();
        offset = (index - span.first_piece) * chunk_tokens;
        row = span.row + offset;
        length = min(span.length - min(offset, span.length), chunk_tokens);
    }
};

}  // namespace delta
