// Turns weights that are packed for the processor into tiles, as they arrive from the host.
//
// The two layouts hold the same bits in another order, so this kernel knows no format. It follows a
// table that says where each word's bits come from. crates/cuda/src/offload/shuffle.rs makes that.
#include "offload/order.cuh"

constexpr int threads = 512, max_parts = 6;
// A unit is one chunk of a panel. A block moves this many at once, and reads the table once for all.
constexpr int batch_units = 4;
constexpr int terms_per_round = 8;

// One matrix of a record, or its row scales.
struct Part {
    u8* to;
    u64 slot_bytes;
    // For each word of a unit's tiles: the bits to invert, and its rounds of terms.
    const uint2* words;
    // Term after term, for all words: a source word's place << 5 | its rotation, and a mask.
    const uint2* terms;
    // Where each source's panels begin in the record.
    u32 from[2];
    // Two where a gate and an up projection are interleaved, and none for a plain copy.
    u32 sources;
    u32 chunk_bytes, panel_bytes, chunks, panels;
    // The words of one row block's tiles, in a unit and in all.
    u32 unit_words, row_block_words;
    u32 row_blocks;
    u32 batches;
    u32 padding;
};

struct Parameters {
    Part parts[max_parts];
    // If there are no `orders`, this one is carried out.
    FetchOrder only;
    const FetchOrder* orders;
    // Null, or a number of orders that takes the place of `count`.
    const u32* count_on_card;
    u32* slots;
    u32 count;
    u32 batches;  // of all parts
};

// Each entry holds the same word of every unit in the batch.
extern __shared__ uint4 staged[];

// The host may have changed these bytes since the card last read them.
DEVICE uint4 read_fresh(const u8* from) { return __ldcv(reinterpret_cast<const uint4*>(from)); }

DEVICE void copy_batch(const Part& part, const FetchOrder& order, u32 batch) {
    const u32 at = 16 * (batch * threads + threadIdx.x);
    if (at >= part.slot_bytes) return;
    *reinterpret_cast<uint4*>(part.to + order.slot * part.slot_bytes + at) =
        read_fresh(order.record + part.from[0] + at);
}

DEVICE void stage_batch(const Part& part, const FetchOrder& order, u32 batch) {
    for (u32 byte = 16 * threadIdx.x; byte < part.sources * part.chunk_bytes; byte += 16 * threads) {
        const u32 source = byte >= part.chunk_bytes, within = byte - source * part.chunk_bytes;
        uint4 read[batch_units] = {};
#pragma unroll
        for (int i = 0; i < batch_units; ++i) {
            const u32 unit = batch * batch_units + i, panel = unit / part.chunks;
            const u32 in_panel = unit % part.chunks * part.chunk_bytes + within;
            // A chunk that is cut short goes on with zeros, which are finite weights in any format.
            if (panel < part.panels && in_panel < part.panel_bytes) {
                read[i] = read_fresh(order.record + part.from[source] +
                                     u64(panel) * part.panel_bytes + in_panel);
            }
        }
        // A gap after every 16 words spreads a column of the panel over the banks.
        uint4* to = staged + byte / 4 + byte / 64;
        to[0] = {read[0].x, read[1].x, read[2].x, read[3].x};
        to[1] = {read[0].y, read[1].y, read[2].y, read[3].y};
        to[2] = {read[0].z, read[1].z, read[2].z, read[3].z};
        to[3] = {read[0].w, read[1].w, read[2].w, read[3].w};
    }
}

DEVICE void shuffle_batch(const Part& part, const FetchOrder& order, u32 batch) {
    const u32 unit_row_blocks = 2 * part.sources, words = unit_row_blocks * part.unit_words;
    u32* const tiles = reinterpret_cast<u32*>(part.to + order.slot * part.slot_bytes);
    u32 first_row_block[batch_units], first_word[batch_units];
#pragma unroll
    for (int i = 0; i < batch_units; ++i) {
        const u32 unit = batch * batch_units + i;
        first_row_block[i] = unit / part.chunks * unit_row_blocks;
        first_word[i] = unit % part.chunks * part.unit_words;
    }
    for (u32 word = threadIdx.x; word < words; word += threads) {
        const auto [inverted, rounds] = __ldg(part.words + word);
        u32 bits[batch_units] = {};
        for (u32 round = 0; round < rounds; ++round) {
#pragma unroll
            for (int index = 0; index < terms_per_round; ++index) {
                const auto [where, mask] =
                    __ldg(part.terms + (round * terms_per_round + index) * words + word);
                const uint4 from = staged[where >> 5];
                bits[0] |= __funnelshift_l(from.x, from.x, where) & mask;
                bits[1] |= __funnelshift_l(from.y, from.y, where) & mask;
                bits[2] |= __funnelshift_l(from.z, from.z, where) & mask;
                bits[3] |= __funnelshift_l(from.w, from.w, where) & mask;
            }
        }
        const u32 in_unit = word / part.unit_words, within = word - in_unit * part.unit_words;
#pragma unroll
        for (int i = 0; i < batch_units; ++i) {
            const u32 row_block = first_row_block[i] + in_unit, at = first_word[i] + within;
            if (row_block < part.row_blocks && at < part.row_block_words)
                tiles[u64(row_block) * part.row_block_words + at] = bits[i] ^ inverted;
        }
    }
}

// The blocks take turns at the batches of all orders.
extern "C" __global__ void __launch_bounds__(threads, 2)
    offload_fetch(const __grid_constant__ Parameters p) {
    release_dependents();
    await_inputs();
    const u32 count = p.count_on_card ? *p.count_on_card : p.count;
    for (u32 item = blockIdx.x; item < count * p.batches; item += gridDim.x) {
        const FetchOrder order = p.orders ? p.orders[item / p.batches] : p.only;
        u32 batch = item % p.batches;
        if (p.slots && batch == 0 && threadIdx.x == 0) {
            p.slots[order.admitted] = order.slot;
            if (order.evicted != absent) p.slots[order.evicted] = absent;
        }
        u32 index = 0;
        while (batch >= p.parts[index].batches) batch -= p.parts[index++].batches;
        const Part& part = p.parts[index];
        if (part.sources == 0) {
            copy_batch(part, order, batch);
            continue;
        }
        stage_batch(part, order, batch);
        __syncthreads();
        shuffle_batch(part, order, batch);
        __syncthreads();
    }
}

struct CopyParameters {
    uint4* to;
    const u8* from;
    u64 pieces;  // of 16 bytes
};

// Moves activations to or from pinned host memory. A copy engine would first finish the weights that
// it is uploading.
extern "C" __global__ void __launch_bounds__(threads) offload_copy(const CopyParameters p) {
    await_inputs();
    const u64 piece = u64(blockIdx.x) * threads + threadIdx.x;
    if (piece < p.pieces) p.to[piece] = read_fresh(p.from + 16 * piece);
}
