// How a grid of resident blocks shares a product that is cut into patches of rows by tokens.
//
// The first `whole_patches` are dealt out in turn. The rest are laid end to end along their
// columns, and each block takes `block_tiles` of that line, so that no block idles while others
// finish. Parts of a patch meet in global memory and are added in a fixed order.
#pragma once

#include "linear/products.cuh"

struct PatchParameters {
    Products products;
    const u8* panels;
    // Two patches for each block.
    float4* parts;
    // One for each block and warp. They are zero between kernels.
    u32* arrivals;
    u32 shared_bytes;
    // How many bytes of weights a block has under way.
    u32 flight_bytes;
};

// Tiles `begin` to `end` of each strip of a patch.
struct Piece {
    u32 patch, first_strip, first_token, begin, end;
};

// Each of `Warps` warps holds whole strips for all the tokens of a patch.
template <int Warps, int WarpStrips, int Tokens>
struct Schedule {
    static constexpr int strips = Warps * WarpStrips;
    // The bytes of bf16 input that go with one tile of each strip.
    static constexpr int input_bytes = 2 * tile_cols * Tokens;
    // Patches that run together share this many panels, so that both operands stay in L2.
    static constexpr int band = 1024 / Tokens;
    // Fragment c of mma, for each strip and each eight tokens.
    using Sums = float[WarpStrips][Tokens / 8][4];

    const PatchParameters& p;
    const Segment& segment;
    u32 next_whole, next_tile;

    DEVICE Schedule(const PatchParameters& p) : p(p), segment(p.products.own_segment()) {
        next_whole = block();
        next_tile = block() * segment.block_tiles;
    }

    DEVICE u32 block() const { return blockIdx.x - segment.first_block; }

    DEVICE bool next(Piece& piece) {
        const u32 depth = segment.matrix.strip_tiles;
        const u32 down = (segment.matrix.strips + strips - 1) / strips;
        const u32 across = (p.products.tokens + Tokens - 1) / Tokens;
        if (next_whole < segment.whole_patches) {
            piece = {.patch = next_whole, .begin = 0, .end = depth};
            next_whole += segment.blocks;
        } else {
            const u32 last = (block() + 1) * segment.block_tiles;
            piece.patch = segment.whole_patches + next_tile / depth;
            if (next_tile >= last || piece.patch >= down * across) return false;
            piece.begin = next_tile % depth;
            piece.end = min(depth, piece.begin + last - next_tile);
            next_tile += piece.end - piece.begin;
        }
        const u32 first = piece.patch / (band * down) * band, width = min(band, across - first);
        const u32 within = piece.patch - first * down;
        piece.first_strip = within / width * strips;
        piece.first_token = (first + within % width) * Tokens;
        return true;
    }

    // Strips past the last repeat it, and their sums are dropped.
    DEVICE const u8* weights(const Piece& piece, u32 strip) const {
        const u32 last = segment.matrix.strips - 1;
        return segment.matrix.tile(min(piece.first_strip + strip, last), piece.begin);
    }

    // `bytes` of input go with each tile.
    DEVICE const u8* inputs(const Piece& piece, u32 bytes) const {
        const u64 before = u64(piece.first_token / Tokens) * segment.matrix.strip_tiles;
        return p.panels + (before + piece.begin) * bytes;
    }

    // Writes a warp's share of the output, once all the parts of the patch are there.
    DEVICE void finish(const Piece& piece, u32 warp, Sums& sums) const {
        const bool whole = piece.end - piece.begin == segment.matrix.strip_tiles;
        if (!whole && !gather_parts(piece, warp, sums)) return;
        switch (p.products.finish) {
            case Finish::store: return write<Finish::store>(piece, warp, sums);
            case Finish::add: return write<Finish::add>(piece, warp, sums);
            case Finish::swiglu: return write<Finish::swiglu>(piece, warp, sums);
            case Finish::handed_on: return hand_on(piece, warp, sums);
        }
    }

private:
    // Leaves this part for the others. The last warp to arrive gets their total, and true.
    DEVICE bool gather_parts(const Piece& piece, u32 warp, Sums& sums) const {
        constexpr int count = WarpStrips * Tokens / 8;
        const u32 lane = threadIdx.x % 32, depth = segment.matrix.strip_tiles;
        const u32 start = (piece.patch - segment.whole_patches) * depth;
        const u32 first = start / segment.block_tiles;
        const u32 last = (start + depth - 1) / segment.block_tiles;
        // A block has at most one part that opens a patch, and one that does not.
        const auto part_of = [&](u32 owner) {
            const u32 slot = 2 * (segment.first_block + owner) + (owner == first);
            return p.parts + (slot * Warps + warp) * count * 32 + lane;
        };
        const auto fragment = [&](int i) { return sums[i / (Tokens / 8)][i % (Tokens / 8)]; };

        float4* own = part_of(block());
#pragma unroll
        for (int i = 0; i < count; ++i) {
            float* c = fragment(i);
            __stcg(own + 32 * i, make_float4(c[0], c[1], c[2], c[3]));
            c[0] = c[1] = c[2] = c[3] = 0.0f;
        }
        __syncwarp();
        u32 earlier = 0;
        if (lane == 0) {
            // The count wraps to zero with the last arrival.
            asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                         : "=r"(earlier)
                         : "l"(p.arrivals + (segment.first_block + first) * Warps + warp),
                           "r"(last - first)
                         : "memory");
        }
        __syncwarp();
        if (__shfl_sync(all_lanes, earlier, 0) != last - first) return false;

        // Small patches read several parts at once, to wait for L2 less often.
        constexpr int batch = count < 8 ? 8 / count : 1;
        for (u32 owner = first; owner <= last; owner += batch) {
#pragma unroll
            for (int i = 0; i < batch * count; ++i) {
                const u32 from = owner + i / count;
                const float4 part = batch == 1 || from <= last
                                        ? __ldcg(part_of(from) + 32 * (i % count))
                                        : float4{};
                float* c = fragment(i % count);
                c[0] += part.x, c[1] += part.y, c[2] += part.z, c[3] += part.w;
            }
        }
        return true;
    }

    // The next op's panels are as tall as these and have no padding columns, so nothing is ragged.
    DEVICE void hand_on(const Piece& piece, u32 warp, const Sums& sums) const {
        const u32 lane = threadIdx.x % 32, first_token = piece.first_token + lane % 4 * 2;
#pragma unroll
        for (int strip = 0; strip < WarpStrips; ++strip) {
            const u32 index = piece.first_strip + warp * WarpStrips + strip;
            const RowPair rows(p.products, segment, index, lane / 4);
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
                u8* to = p.products.next.at(first_token + odd, 8 * index) + lane / 4 * 2;
#pragma unroll
                for (int eight = 0; eight < Tokens / 8; ++eight) {
                    const float(&c)[4] = sums[strip][eight];
                    rows.hand_on(to + 8 * 128 * eight, c[odd], c[2 + odd]);
                }
            }
        }
    }

    template <Finish How>
    DEVICE void write(const Piece& piece, u32 warp, const Sums& sums) const {
        const u32 lane = threadIdx.x % 32, first_token = piece.first_token + lane % 4 * 2;
        const u64 stride = p.products.output.stride;
        const int tokens_left = p.products.tokens - first_token;
#pragma unroll
        for (int strip = 0; strip < WarpStrips; ++strip) {
            const u32 index = piece.first_strip + warp * WarpStrips + strip;
            const RowPair rows(p.products, segment, index, lane / 4);
            float* to = rows.output + first_token * stride;
#pragma unroll
            for (int eight = 0; eight < Tokens / 8; ++eight, to += 8 * stride) {
                // Addresses that were all worked out first would not fit in the registers.
                asm volatile("" : "+l"(to));
                const float(&c)[4] = sums[strip][eight];
                rows.write(How, to, 8 * eight < tokens_left, c[0], c[2]);
                rows.write(How, to + stride, 8 * eight + 1 < tokens_left, c[1], c[3]);
            }
        }
    }
};
