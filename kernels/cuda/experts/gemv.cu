// The experts as GEMVs, for a few tokens: each pair of token and expert reads the weights for
// itself. A warp asks for all its tiles at once. Every block repeats the top-k, which is quicker
// than waiting for a kernel that does it.
#include "barrier.cuh"
#include "experts/top_k.cuh"

namespace experts {

constexpr int split_k_warps = 4, max_down_warps = 16;
constexpr u32 input_bytes = 2 * tile_cols;

// Every column of the products is the same, so even lanes keep row g, and odd ones row g + 8.
template <class Tile>
DEVICE void add_tile(float& sum, const DeviceMatrix& matrix, InShared memory, u32 inputs) {
    // A tile that is stored as its fragments is loaded a step at a time, to spare registers.
    constexpr bool plain = Tile::bytes == Bf16::bytes;
    // Scaling a group's sum is cheaper than scaling its weights.
    constexpr bool has_codebook = HasCodebook<typename Tile::Codes>;
    constexpr int steps = Tile::Scales::steps;
    constexpr bool scales_sums = !Tile::Scales::has_minima && (steps >= 4 || has_codebook);
    constexpr int group = !scales_sums ? tile_steps : steps < 4 ? steps : 4;
    const u32 lane = has_codebook ? fresh_lane() : threadIdx.x % 32;
    inputs += has_codebook ? lane % 4 * 8 : lane / 8 * 16;
    Tile tile(matrix);
    if constexpr (!plain) tile.load(memory, lane);
    u32 a[4], b[4];
#pragma unroll
    for (int first = 0; first < tile_steps; first += group) {
        float c[4] = {};
#pragma unroll
        for (int step = first; step < first + group; ++step) {
            if (step % 2 == 0) read_inputs<Tile>(b, inputs, step);
            if constexpr (plain) {
                load_words<32, 4>(tile.codes.words + 4 * step, memory + 512 * step, lane);
                tile.levels(step, a);
            } else if constexpr (scales_sums) {
                tile.levels(step, a);
            } else {
                tile.decode(step, a);
            }
            mma_bf16(c, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
            if constexpr (HasLowTerm<Tile>) {
                tile.codes.low_term(step, a);
                mma_bf16(c, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
            }
        }
        const float upper = scales_sums ? tile.scale(first, 0) : 1.0f;
        const float lower = scales_sums ? tile.scale(first, 1) : 1.0f;
        sum = fmaf(lane % 2 ? c[2] : c[0], lane % 2 ? lower : upper, sum);
    }
}

// A warp's product of some tiles of a row block and one row of inputs. It is set up before the
// expert is known, and asks for the weights before the inputs exist.
class Product {
    const ExpertWeights& projection;
    u32 batch, inputs;
    Barrier arrived;

public:
    DEVICE Product(const ExpertWeights& projection, u32 buffer_bytes) : projection(projection) {
        extern __shared__ __align__(128) u8 buffers[];
        __shared__ u64 barriers[32];
        batch = uniform(buffer_bytes / (projection.weights.tile_bytes + input_bytes));
        inputs = shared_address(buffers) + own_warp() * buffer_bytes;
        arrived = Barrier::at(barriers[own_warp()]);
        if (threadIdx.x % 32 == 0) arrived.init(32), publish_shared();
        __syncwarp();
    }

    // Runs once, and then gives up its barrier.
    DEVICE float run(u32 row_block, u32 first, u32 end, u32 row) const {
        const u32 lane = threadIdx.x % 32, tiles = inputs + batch * input_bytes;
        if (projection.weights.row_scales)
            prefetch_l2(projection.weights.row_scales + row_block * tile_rows);
        float sum = 0.0f;
        for (u32 parity = 0; first < end; first += batch, parity ^= 1) {
            const u32 count = min(batch, end - first);
            copy_together(tiles, projection.weights.tile(row_block, first),
                          count * projection.weights.tile_bytes, arrived);
            await_inputs();
            release_dependents();
#pragma unroll 1
            for (u32 at = 8 * lane; at < count * tile_cols; at += 256) {
                const u32 column = first * tile_cols + at;
                const bool present = column < projection.input_stride;
                copy_async16(inputs + 2 * at, projection.input(row) + (present ? column : 0),
                             present);
            }
            arrived.arrive_after_copies();
            arrived.wait(parity);
            with_layout<Order::runs>(projection.weights.layout, [&]<class Tile>() {
#pragma unroll 1
                for (u32 index = 0; index < count; ++index) {
                    add_tile<Tile>(sum, projection.weights, InShared{tiles + index * Tile::bytes},
                                   inputs + index * input_bytes);
                }
            });
            __syncwarp();
        }
        if (lane == 0) arrived.retire();
        return sum * projection.row_scale(row_block * tile_rows + lane / 4 + lane % 2 * 8);
    }
};

DEVICE void keep(float (&to)[tile_rows], float row) {
    const u32 lane = threadIdx.x % 32;
    if (lane % 4 < 2) to[lane / 4 + lane % 2 * 8] = row;
}

// A thread for each row of the block's row blocks.
DEVICE void gate_up_epilogue(const Parameters& p, const float (&partial)[32][tile_rows]) {
    const bool routed = blockIdx.y < p.top_k;
    const ExpertWeights& projection = routed ? p.routed : p.shared;
    const u32 within = threadIdx.x / tile_rows, row = threadIdx.x % tile_rows;
    const u32 row_block = blockIdx.x * (blockDim.x / 32 / split_k_warps) + within;
    const u32 rows = projection.epilogue == gated ? tile_rows / 2 : tile_rows,
              column = row_block * rows + row;
    if (row >= rows || row_block >= projection.row_blocks) return;
    float first = 0.0f, second = 0.0f;
#pragma unroll
    for (int i = 0; i < split_k_warps; ++i) {
        first += partial[within * split_k_warps + i][row];
        second += partial[within * split_k_warps + i][row ^ 8];
    }
    u16* to = projection.output(routed ? blockIdx.z * p.top_k + blockIdx.y : blockIdx.z) + column;
    const float value = projection.epilogue == up
                            ? unpack_pair(*to).x * first
                            : silu(first) * (projection.epilogue == gated ? second : 1.0f);
    *to = pack_bf16(column < projection.width ? value : 0.0f, 0.0f);
}

// A block per group of row blocks (x), expert (y: the top-k in order, then the shared one) and
// token (z). `split_k_warps` warps divide each row block along K. No block lets the next kernel
// start before the router's logits are complete.
DEVICE void gate_up(const Parameters& p) {
    __shared__ float partial[32][tile_rows];
    __shared__ u32 chosen_slot;
    const u32 warp = own_warp(), token = blockIdx.z, place = blockIdx.y;
    const u32 row_block = (blockIdx.x * (blockDim.x / 32) + warp) / split_k_warps,
              share = warp % split_k_warps;
    const bool routed = place < p.top_k;
    const ExpertWeights& projection = routed ? p.routed : p.shared;
    const Product product(projection, p.buffer_bytes);

    u32 slot = 0;
    if (routed) {
        await_inputs();
        release_dependents();
        if (warp == 0) {
            const Ranked ranked = rank(p, token, place + 1);
            if (threadIdx.x == place) chosen_slot = p.slot_of(ranked.expert);
        }
        __syncthreads();
        slot = uniform(chosen_slot);
    }
    if (row_block < projection.row_blocks && slot != absent) {
        const u32 tiles = projection.weights.k_tiles;
        keep(partial[warp],
             product.run(slot * projection.row_blocks + row_block, tiles * share / split_k_warps,
                         tiles * (share + 1) / split_k_warps, token));
    }
    await_inputs();
    __syncthreads();

    if (threadIdx.x < blockDim.x / 32 / split_k_warps * tile_rows) gate_up_epilogue(p, partial);
}

// A block per row block (x) and token (y), whose warps share out the experts. The logits are
// complete before it starts, so its weights arrive while `gate_up` runs.
DEVICE void down(const Parameters& p) {
    __shared__ float products[max_used][tile_rows], shares[max_used], before[tile_rows];
    __shared__ u32 chosen_slots[max_used];
    const u32 token = blockIdx.y, used = p.top_k + (p.shared.row_blocks > 0);
    release_dependents();
    if (blockIdx.x >= p.routed.row_blocks) return await_inputs();
    if (threadIdx.x < 32) {
        const u32 column = blockIdx.x * tile_rows + threadIdx.x;
        const bool exists = threadIdx.x < tile_rows && column < p.hidden;
        const float old = exists ? __ldcg(p.residual.row(token) + column) : 0.0f;
        const float shared_share = p.shared_share(token);
        const Ranked ranked = rank(p, token, p.top_k);
        chosen_slots[threadIdx.x] = p.slot_of(ranked.expert);
        shares[threadIdx.x] = ranked.share(p.top_k);
        if (exists) before[threadIdx.x] = old;
        __syncwarp();
        chosen_slots[p.top_k] = 0, shares[p.top_k] = shared_share;
    }
    __syncthreads();

    for (u32 place = own_warp(); place < used; place += blockDim.x / 32) {
        if (chosen_slots[place] == absent) {
            await_inputs();
            keep(products[place], 0.0f);
            continue;
        }
        const ExpertWeights& projection = place < p.top_k ? p.routed : p.shared;
        const u32 row_block = chosen_slots[place] * projection.row_blocks + blockIdx.x;
        const u32 row = place < p.top_k ? token * p.top_k + place : token;
        keep(
            products[place],
            Product(projection, p.buffer_bytes).run(row_block, 0, projection.weights.k_tiles, row));
    }
    __syncthreads();

    const u32 column = blockIdx.x * tile_rows + threadIdx.x;
    if (threadIdx.x >= tile_rows || column >= p.hidden) return;
    float total = 0.0f;
#pragma unroll
    for (u32 place = 0; place < max_used; ++place) {
        if (place % 11 == 0 && place >= used) break;
        total += place < used ? shares[place] * products[place][threadIdx.x] : 0.0f;
    }
    p.residual.row(token)[column] = before[threadIdx.x] + total;
}

}  // namespace experts

EXPERTS_KERNEL(gate_up, 1024) { experts::gate_up(p); }

EXPERTS_KERNEL(down, 32 * experts::max_down_warps, 2) { experts::down(p); }
