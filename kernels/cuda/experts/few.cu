// The experts for a few tokens, where each choice reads its expert's weights for itself. A warp asks
// for all its tiles at once, and every block repeats the choice, which is quicker than waiting for
// a kernel that makes it.
#include "experts/choose.cuh"

namespace experts {

constexpr int inner_warps = 4, most_down_warps = 16;
constexpr u32 input_bytes = 2 * tile_cols;

// A tile that is stored as its fragments is loaded a step at a time, to spare registers.
template <class Tile>
constexpr bool is_plain = Tile::bytes == Bf16::bytes;

// A strip times one row of inputs, over some of its tiles. The weights are asked
// for before the inputs exist.
DEVICE float product(const Bank& bank, u32 strip, u32 first, u32 end, u32 row, u32 buffer_bytes) {
    extern __shared__ __align__(16) u8 buffers[];
    const u32 lane = threadIdx.x % 32, tile_bytes = bank.weights.tile_bytes;
    const u32 batch = buffer_bytes / (tile_bytes + input_bytes);
    const u32 inputs = shared_address(buffers) + threadIdx.x / 32 * buffer_bytes;
    const u32 tiles = inputs + batch * input_bytes;
    // Even lanes keep row g, and odd ones row g + 8.
    const float scale = bank.weights.row_scale(strip * tile_rows + lane / 4 + lane % 2 * 8);
    float sums[4] = {};
    for (; first < end; first += batch) {
        const u32 count = min(batch, end - first);
        const u8* weights = bank.weights.tile(strip, first);
        for (u32 at = 16 * lane; at < count * tile_bytes; at += 512) copy_async16(tiles + at, weights + at);
        await_inputs();
        release_dependents();
        for (u32 at = 8 * lane; at < count * tile_cols; at += 256) {
            const u32 column = first * tile_cols + at;
            const bool present = column < bank.input_stride;
            copy_async16(inputs + 2 * at, bank.input(row) + (present ? column : 0), present);
        }
        copy_async_commit();
        copy_async_wait<0>();
        __syncwarp();
        with_layout(bank.weights.layout, [&]<class Tile>() {
#pragma unroll 1
            for (u32 index = 0; index < count; ++index) {
                const InShared memory{tiles + index * Tile::bytes};
                Tile tile;
                if constexpr (!is_plain<Tile>) tile.load(memory, lane);
                const auto decode = [&](int step, u32 (&a)[4]) {
                    if constexpr (is_plain<Tile>) {
                        load_words<32, 4>(a, memory + 512 * step, lane);
                    } else {
                        tile.decode(step, a);
                    }
                };
#pragma unroll
                for (int step = 0; step < tile_steps; step += 2) {
                    u32 a[4], b[4];
                    ldmatrix(b, inputs + index * input_bytes + 32 * step + lane / 8 * 16);
                    decode(step, a);
                    mma_bf16(sums, a, b[0], b[1]);
                    decode(step + 1, a);
                    mma_bf16(sums, a, b[2], b[3]);
                }
            }
        });
        __syncwarp();
    }
    return scale * (lane % 2 ? sums[2] : sums[0]);
}

DEVICE void keep(float (&to)[tile_rows], float row) {
    const u32 lane = threadIdx.x % 32;
    if (lane % 4 < 2) to[lane / 4 + lane % 2 * 8] = row;
}

// A block per strip (x), expert (y: the shared one, then the choices in order) and token (z). No
// block lets the next kernel start before the logits are complete.
DEVICE void inner(const Parameters& p) {
    __shared__ float partial[inner_warps][tile_rows];
    __shared__ u32 chosen_expert;
    const u32 warp = threadIdx.x / 32, token = blockIdx.z, place = blockIdx.y - (gridDim.y - p.chosen);
    const bool routed = place < p.chosen;
    const Bank& bank = routed ? p.routed : p.shared;
    if (blockIdx.x >= bank.strips) return await_inputs();

    u32 strip = blockIdx.x;
    if (routed) {
        await_inputs();
        release_dependents();
        if (warp == 0) {
            const Ranked ranked = rank(p, token, place + 1);
            if (threadIdx.x == place) chosen_expert = ranked.expert;
        }
        __syncthreads();
        strip += chosen_expert * bank.strips;
    }
    const u32 tiles = bank.weights.strip_tiles;
    keep(partial[warp], product(bank, strip, tiles * warp / inner_warps, tiles * (warp + 1) / inner_warps,
                                token, p.buffer_bytes));
    await_inputs();
    __syncthreads();

    const u32 rows = bank.finish == gated ? tile_rows / 2 : tile_rows;
    if (threadIdx.x >= rows) return;
    float first = 0.0f, second = 0.0f;
#pragma unroll
    for (int i = 0; i < inner_warps; ++i) first += partial[i][threadIdx.x], second += partial[i][threadIdx.x ^ 8];
    const u32 column = blockIdx.x * rows + threadIdx.x;
    u16* to = bank.output(routed ? token * p.chosen + place : token) + column;
    const float value = bank.finish == up ? unpack_pair(*to).x * first
                                          : silu(first) * (bank.finish == gated ? second : 1.0f);
    *to = pack_bf16(column < bank.width ? value : 0.0f, 0.0f);
}

// A block per strip (x) and token (y), whose warps share out the experts. The logits are complete
// before it starts, so its weights arrive while `inner` runs.
DEVICE void down(const Parameters& p) {
    __shared__ float products[most_used][tile_rows], shares[most_used], before[tile_rows];
    __shared__ u32 chosen_experts[most_used];
    const u32 token = blockIdx.y, used = p.chosen + (p.shared.strips > 0);
    release_dependents();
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

    for (u32 place = threadIdx.x / 32; place < used; place += blockDim.x / 32) {
        const Bank& bank = place < p.chosen ? p.routed : p.shared;
        const u32 strip = chosen_experts[place] * bank.strips + blockIdx.x;
        const u32 row = place < p.chosen ? token * p.chosen + place : token;
        keep(products[place], product(bank, strip, 0, bank.weights.strip_tiles, row, p.buffer_bytes));
    }
    __syncthreads();

    const u32 column = blockIdx.x * tile_rows + threadIdx.x;
    if (threadIdx.x >= tile_rows || column >= p.hidden) return;
    float total = 0.0f;
    for (u32 place = 0; place < used; ++place) total += shares[place] * products[place][threadIdx.x];
    p.residual.row(token)[column] = before[threadIdx.x] + total;
}

}  // namespace experts

EXPERTS_KERNEL(inner, 32 * experts::inner_warps, 8) { experts::inner(p); }

EXPERTS_KERNEL(down, 32 * experts::most_down_warps, 2) { experts::down(p); }
