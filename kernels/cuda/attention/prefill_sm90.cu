// Flash attention with wgmma. One warpgroup fills a ring with tiles of keys and values. The other
// two have 64 rows each and take turns on the tensor cores, so that one's softmax hides behind the
// other's products.
#include "attention/barrier.cuh"
#include "attention/flash.cuh"
#include "attention/warpgroup.cuh"

constexpr u32 threads = 384;
constexpr u32 slots = 5;
// Named barriers, each the first of two.
constexpr u32 queries_ready = 1, turn = 3;

template <u32 Width>
struct Shared {
    u8 queries[2 * block_rows * Width];
    // Keys and values alternate.
    u8 ring[slots][2 * page_tokens * Width];
    Barrier filled[slots], emptied[slots];
};

struct Cursor {
    u32 slot = 0, parity = 0;

    // Returns the place that it leaves.
    DEVICE Cursor advance() {
        const Cursor old = *this;
        if (++slot == slots) slot = 0, parity ^= 1;
        return old;
    }
};

template <bool Packed, u32 Width>
DEVICE void produce(const Parameters& p, const Work& work, Shared<Width>& shared) {
    const u32 key_bytes = tile_bytes(Packed ? p.key_format : Format::bf16, Width);
    const u32 pair_bytes = key_bytes + tile_bytes(Packed ? p.value_format : Format::bf16, Width);
    if (!Packed && threadIdx.x % 128 != 0) return;
    Cursor cursor;
    for (u32 position = work.begin; position < work.end; position += page_tokens) {
        const u8* tile = work.key_tile(p, position, pair_bytes);
#pragma unroll 1
        for (u32 is_value = 0; is_value < 2; ++is_value, tile += key_bytes) {
            const auto [slot, parity] = cursor.advance();
            if constexpr (Packed) {
                const Format format = is_value ? p.value_format : p.key_format;
                Unpacker<Width, page_tokens, 128> unpacker;
                unpacker.load(format, tile, 0);
                shared.emptied[slot].wait(parity ^ 1);
                unpacker.template store<page_tokens>(format, shared.ring[slot]);
                publish_shared();
                shared.filled[slot].arrive();
            } else {
                shared.emptied[slot].wait(parity ^ 1);
                shared.filled[slot].arrive_with_copy(shared_address(shared.ring[slot]), tile, key_bytes);
            }
        }
    }
}

template <u32 Width>
DEVICE void consume(const Parameters& p, const Work& work, Shared<Width>& shared, u32 group) {
    const u32 warp = threadIdx.x / 32;
    work.fetch_queries<Width>(p, shared_address(shared.queries), warp);
    Softmax<Width> softmax(work, warp);
    copy_async_wait<0>();
    publish_shared();
    named_sync<128>(queries_ready + group);

    float scores[8][4] = {};
    u32 weights[4][4];
    Cursor cursor;
    const auto take = [&] {
        const auto [slot, parity] = cursor.advance();
        shared.filled[slot].wait(parity);
        return slot;
    };
    const auto give_back = [&](u32 slot) {
        if (threadIdx.x % 32 == 0) shared.emptied[slot].arrive();
    };
    const auto start_scores = [&](u32 slot) {
        const u64 queries = describe(shared_address(shared.queries) + group * 64 * 128);
        const u64 keys = describe(shared_address(shared.ring[slot]));
        multiply_rows<false>(scores, queries, keys);
#pragma unroll
        for (u32 k = 1; k < Width / 16; ++k) {
            multiply_rows<true>(scores, queries + k / 4 * 8 * block_rows + k % 4 * 2,
                                keys + k / 4 * 8 * page_tokens + k % 4 * 2);
        }
        products_commit();
    };
    const auto start_output = [&](u32 slot) {
        const u64 values = describe(shared_address(shared.ring[slot]));
#pragma unroll
        for (u32 i = 0; i < Width / 16; ++i) {
            const u32 k = i / (Width / 64), slab = i % (Width / 64);
            multiply_columns(softmax.output + 8 * slab, weights[k], values + slab * 8 * page_tokens + k * 128);
        }
        products_commit();
    };
    const auto weigh = [&](u32 slot, u32 position) {
        products_wait<0>();
        pin(scores);
        pin(softmax.output);
        give_back(slot);
        softmax.weigh(scores, position, weights);
        pin(softmax.output);
    };

    if (work.begin < work.end) {
        const u32 first = take();
        products_begin();
        start_scores(first);
        weigh(first, work.begin);
        if (group == 1) named_arrive<256>(turn);
#pragma unroll 1
        for (u32 position = work.begin + page_tokens; position < work.end; position += page_tokens) {
            const u32 values = take(), keys = take();
            named_sync<256>(turn + group);
            products_begin();
            start_output(values);
            start_scores(keys);
            named_arrive<256>(turn + 1 - group);
            products_wait<1>();
            give_back(values);
            weigh(keys, position);
        }
        const u32 last = take();
        if (group == 0) named_sync<256>(turn);
        products_begin();
        start_output(last);
        products_wait<0>();
        pin(softmax.output);
    }
    softmax.finish(p, work, warp);
}

template <bool Packed, u32 Width>
DEVICE void prefill(const Parameters& p) {
    // The swizzle follows the address, so tiles start at multiples of 1024.
    extern __shared__ __align__(1024) u8 bytes[];
    Shared<Width>& shared = *reinterpret_cast<Shared<Width>*>(bytes);
    release_dependents();
    if (threadIdx.x < slots) {
        shared.filled[threadIdx.x].init(Packed ? 128 : 1);
        shared.emptied[threadIdx.x].init(8);
        publish_shared();
    }
    __syncthreads();
    await_inputs();
    // The shuffle tells the compiler that a warp agrees on it.
    const u32 group = __shfl_sync(all_lanes, threadIdx.x / 128, 0);
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Packed ? 72 : 40));
        produce<Packed>(p, Work(p), shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Packed ? 216 : 232));
        consume(p, Work(p), shared, group);
    }
}

FOR_EACH_WIDTH(PREFILLS)
