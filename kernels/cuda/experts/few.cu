// The experts for a few tokens, where each choice reads its expert's weights for itself. A warp
// asks for all its tiles at once, and every block repeats the choice, which is quicker than waiting
// for a kernel that makes it.
#include "barrier.cuh"
#include "experts/choose.cuh"

namespace experts {

constexpr int strip_warps = 4, most_down_warps = 16;
constexpr u32 input_bytes = 2 * tile_cols;

// Every column of the products is the same, so even lanes keep row g, and odd ones row g + 8.
template <class Tile>
DEVICE void add_tile(float& sum, InShared memory, u32 inputs) {
    // A tile that is stored as its fragments is loaded a step at a time, to spare registers.
    constexpr bool plain = Tile::bytes == Bf16::bytes;
    // Scaling a group's sum is cheaper than scaling its weights.
    constexpr bool scales_sums = !Tile::Scales::has_minima && Tile::Scales::steps >= 4;
    constexpr int group = scales_sums ? 4 : tile_steps;
    const u32 lane = threadIdx.x % 32;
    Tile tile;
    if constexpr (!plain) tile.load(memory, lane);
#pragma unroll
    for (int first = 0; first < tile_steps; first += group) {
        float c[4] = {};
        u32 a[4], b[4];
#pragma unroll
        for (int step = first; step < first + group; ++step) {
            if (step % 2 == 0) ldmatrix(b, inputs + 32 * step + lane / 8 * 16);
            if constexpr (plain) {
                load_words<32, 4>(a, memory + 512 * step, lane);
            } else if constexpr (scales_sums) {
                tile.levels(step, a);
            } else {
                tile.decode(step, a);
            }
            mma_bf16(c, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
        }
        const float upper = scales_sums ? tile.scale(first, 0) : 1.0f;
        const float lower = scales_sums ? tile.scale(first, 1) : 1.0f;
        sum = fmaf(lane % 2 ? c[2] : c[0], lane % 2 ? lower : upper, sum);
    }
}

// A warp's product of some tiles of a strip and one row of inputs. It is set up before the expert
// is known, and asks for the weights before the inputs exist.
class Product {
    const Bank& bank;
    u32 batch, inputs;
    Barrier arrived;

public:
    DEVICE Product(const Bank& bank, u32 buffer_bytes) : bank(bank) {
        extern __shared__ __align__(128) u8 buffers[];
        __shared__ u64 barriers[32];
        batch = uniform(buffer_bytes / (bank.weights.tile_bytes + input_bytes));
        inputs = shared_address(buffers) + own_warp() * buffer_bytes;
        arrived = Barrier::at(barriers[own_warp()]);
        if (threadIdx.x % 32 == 0) arrived.init(32), publish_shared();
        __syncwarp();
    }

    // Runs once, and then gives up its barrier.
    DEVICE float run(u32 strip, u32 first, u32 end, u32 row) const {
        const u32 lane = threadIdx.x % 32, tiles = inputs + batch * input_bytes;
        if (bank.weights.row_scales) prefetch_l2(bank.weights.row_scales + strip * tile_rows);
        float sum = 0.0f;
        for (u32 parity = 0; first < end; first += batch, parity ^= 1) {
            const u32 count = min(batch, end - first);
            copy_together(tiles, bank.weights.tile(strip, first), count * bank.weights.tile_bytes,
                          arrived);
            await_inputs();
            release_dependents();
#pragma unroll 1
            for (u32 at = 8 * lane; at < count * tile_cols; at += 256) {
                const u32 column = first * tile_cols + at;
                const bool present = column < bank.input_stride;
                copy_async16(inputs + 2 * at, bank.input(row) + (present ? column : 0), present);
            }
            arrived.arrive_after_copies();
            arrived.wait(parity);
            with_layout(bank.weights.layout, [&]<class Tile>() {
#pragma unroll 1
                for (u32 index = 0; index < count; ++index) {
                    add_tile<Tile>(sum, InShared{tiles + index * Tile::bytes},
                                   inputs + index * input_bytes);
                }
            });
            __syncwarp();
        }
        if (lane == 0) arrived.retire();
        return sum * bank.weights.row_scale(strip * tile_rows + lane / 4 + lane % 2 * 8);
    }
};

DEVICE void keep(float (&to)[tile_rows], float row) {
    const u32 lane = threadIdx.x % 32;
    if (lane % 4 < 2) to[lane / 4 + lane % 2 * 8] = row;
}

// A thread for each row of the block's strips.
DEVICE void finish_inner(const Parameters& p, const float (&partial)[32][tile_rows]) {
    const bool routed = blockIdx.y < p.chosen;
    const Bank& bank = routed ? p.routed : p.shared;
    const u32 within = threadIdx.x / tile_rows, row = threadIdx.x % tile_rows;
    const u32 strip = blockIdx.x * (blockDim.x / 32 / strip_warps) + within;
    const u32 rows = bank.finish == gated ? tile_rows / 2 : tile_rows, column = strip * rows + row;
    if (row >= rows || strip >= bank.strips) return;
    float first = 0.0f, second = 0.0f;
#pragma unroll
    for (int i = 0; i < strip_warps; ++i) {
        first += partial[within * strip_warps + i][row];
        second += partial[within * strip_warps + i][row ^ 8];
    }
    u16* to = bank.output(routed ? blockIdx.z * p.chosen + blockIdx.y : blockIdx.z) + column;
    const float value = bank.finish == up ? unpack_pair(*to).x * first
                                          : silu(first) * (bank.finish == gated ? second : 1.0f);
    *to = pack_bf16(column < bank.width ? value : 0.0f, 0.0f);
}

// A block per run of strips (x), expert (y: the choices in order, then the shared one) and token
// (z). No block lets the next kernel start before the logits are complete.
DEVICE void inner(const Parameters& p) {
    __shared__ float partial[32][tile_rows];
    __shared__ u32 chosen_expert;
    const u32 warp = own_warp(), token = blockIdx.z, place = blockIdx.y;
    const u32 strip = (blockIdx.x * (blockDim.x / 32) + warp) / strip_warps,
              share = warp % strip_warps;
    const bool routed = place < p.chosen;
    const Bank& bank = routed ? p.routed : p.shared;
    const Product product(bank, p.buffer_bytes);

    u32 expert = 0;
    if (routed) {
        await_inputs();
        release_dependents();
        if (warp == 0) {
            const Ranked ranked = rank(p, token, place + 1);
            if (threadIdx.x == place) chosen_expert = ranked.expert;
        }
        __syncthreads();
        expert = uniform(chosen_expert);
    }
    if (strip < bank.strips) {
        const u32 tiles = bank.weights.strip_tiles;
        keep(partial[warp], product.run(expert * bank.strips + strip, tiles * share / strip_warps,
                                        tiles * (share + 1) / strip_warps, token));
    }
    await_inputs();
    __syncthreads();

    if (threadIdx.x < blockDim.x / 32 / strip_warps * tile_rows) finish_inner(p, partial);
}

// A block per strip (x) and token (y), whose warps share out the experts. The logits are complete
// before it starts, so its weights arrive while `inner` runs.
DEVICE void down(const Parameters& p) {
    __shared__ float products[most_used][tile_rows], shares[most_used], before[tile_rows];
    __shared__ u32 chosen_experts[most_used];
    const u32 token = blockIdx.y, used = p.chosen + (p.shared.strips > 0);
    release_dependents();
    if (blockIdx.x >= p.routed.strips) return await_inputs();
    if (threadIdx.x < 32) {
        const u32 column = blockIdx.x * tile_rows + threadIdx.x;
        const bool exists = threadIdx.x < tile_rows && column < p.hidden;
        const float old = exists ? __ldcg(p.residual.row(token) + column) : 0.0f;
        const float shared_share = p.shared_share(token);
        const Ranked ranked = rank(p, token, p.chosen);
        chosen_experts[threadIdx.x] = ranked.expert;
        shares[threadIdx.x] = ranked.share(p.chosen);
        if (exists) before[threadIdx.x] = old;
        __syncwarp();
        chosen_experts[p.chosen] = 0, shares[p.chosen] = shared_share;
    }
    __syncthreads();

    for (u32 place = own_warp(); place < used; place += blockDim.x / 32) {
        const Bank& bank = place < p.chosen ? p.routed : p.shared;
        const u32 strip = chosen_experts[place] * bank.strips + blockIdx.x;
        const u32 row = place < p.chosen ? token * p.chosen + place : token;
        keep(products[place],
             Product(bank, p.buffer_bytes).run(strip, 0, bank.weights.strip_tiles, row));
    }
    __syncthreads();

    const u32 column = blockIdx.x * tile_rows + threadIdx.x;
    if (threadIdx.x >= tile_rows || column >= p.hidden) return;
    float total = 0.0f;
#pragma unroll
    for (u32 place = 0; place < most_used; ++place) {
        if (place % 11 == 0 && place >= used) break;
        total += place < used ? shares[place] * products[place][threadIdx.x] : 0.0f;
    }
    p.residual.row(token)[column] = before[threadIdx.x] + total;
}

}  // namespace experts

EXPERTS_KERNEL(inner, 1024) { experts::inner(p); }

EXPERTS_KERNEL(down, 32 * experts::most_down_warps, 2) { experts::down(p); }
