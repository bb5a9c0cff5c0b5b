// Flash attention with mma.sync, within 99 KB of shared memory. There is room for one tile of keys
// and one of values, so each arrives while the other is in use.
#pragma once

#include "attention/flash.cuh"

constexpr u32 threads = 256;

template <bool Packed, u32 Width>
DEVICE void prefill(const Parameters& p) {
    constexpr u32 step = Width == 256 ? 32 : 64;
    extern __shared__ __align__(128) u8 shared[];
    u8* const keys = shared + 2 * block_rows * Width;
    u8* const values = keys + 2 * step * Width;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 key_bytes = tile_bytes(Packed ? p.key_format : Format::bf16, Width);
    const u32 pair_bytes = key_bytes + tile_bytes(Packed ? p.value_format : Format::bf16, Width);

    Unpacker<Width, step, threads> unpacker;
    const auto fetch = [&](Format format, const u8* tile, u32 position, u8* to) {
        if constexpr (Packed) {
            unpacker.load(format, tile, position % page_tokens);
        } else {
            const u8* from = tile + position % page_tokens * 128 + 16 * threadIdx.x;
#pragma unroll
            for (u32 at = 0; at < 2 * step * Width; at += 16 * threads) {
                const u32 slab = at / (128 * step), within = at % (128 * step);
                copy_async16(shared_address(to) + at + 16 * threadIdx.x,
                             from + slab * 128 * page_tokens + within);
            }
            copy_async_commit();
        }
    };
    const auto receive = [&](Format format, u8* to) {
        if constexpr (Packed) unpacker.template store<step>(format, to);
        copy_async_wait<0>();
        __syncthreads();
    };

    release_dependents();
    if (Work::idle(p)) return;
    const Work work(p);
    Softmax<Width> softmax(work, warp);
    const bool has_rows = work.first_row + 16 * warp < work.rows();
    const u8* tile = work.key_tile(p, work.begin, pair_bytes);
    await_inputs();
    work.fetch_queries<Width>(p, shared_address(shared), warp);
    fetch(p.key_format, tile, work.begin, keys);

#pragma unroll 1
    for (u32 position = work.begin; position < work.end; position += step) {
        const u8* next = work.key_tile(p, min(position + step, work.end - 1), pair_bytes);
        receive(p.key_format, keys);
        fetch(p.value_format, tile + key_bytes, position, values);
        u32 weights[step / 16][4];
        if (has_rows) {
            float scores[step / 8][4] = {};
#pragma unroll
            for (u32 k = 0; k < Width / 16; ++k) {
                u32 query[4], key[4];
                ldmatrix(query, shared_address(shared) +
                                    swizzled<block_rows>(16 * warp + lane % 16, 2 * k + lane / 16));
#pragma unroll
                for (u32 n = 0; n < step / 16; ++n) {
                    const u32 row = 16 * n + lane / 16 * 8 + lane % 8;
                    ldmatrix(key, shared_address(keys) + swizzled<step>(row, 2 * k + lane / 8 % 2));
                    mma_bf16(scores[2 * n], query, key[0], key[1]);
                    mma_bf16(scores[2 * n + 1], query, key[2], key[3]);
                }
            }
            softmax.weigh(scores, position, weights);
        }

        receive(p.value_format, values);
        tile = next;
        if (position + step < work.end) fetch(p.key_format, tile, position + step, keys);
        if (has_rows) softmax.add_values(weights, shared_address(values));
    }
    copy_async_wait<0>();
    softmax.epilogue(p, work, warp);
}
