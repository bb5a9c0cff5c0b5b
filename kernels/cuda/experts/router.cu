// The norm and the router's logits for a small step: a block per strip and eight tokens, whose warps
// share out the columns. The norm's divisor is applied last, so that nothing waits for it.
#include "experts/experts.cuh"

namespace experts {

constexpr int warps = 16, block_tokens = 8;
// In 16-bit values; the padding spreads the tokens over the banks.
constexpr int staged_stride = tile_cols + 8;

// One warp's tokens, times the norm's weights, in one tile's columns.
struct Staged {
    alignas(16) u16 values[block_tokens][staged_stride];
    float squares[block_tokens];

    DEVICE void fill(const Parameters& p, u32 first, u32 count, u32 column, float4 weight) {
        const u32 lane = threadIdx.x % 32;
#pragma unroll 1
        for (u32 token = 0; token < count; token += 2) {
            float4 x[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                x[i] = load_columns(p.residual.row(first + token + i), column, token + i < count ? p.hidden : 0);
            }
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                reinterpret_cast<uint2*>(values[token + i])[lane] = weighted(x[i], weight, 1.0f);
                const float sum = warp_sum(sum_of_squares(x[i]));
                if (lane == 0) squares[token + i] += sum;
            }
        }
    }
};

DEVICE void route(const Parameters& p) {
    __shared__ Staged staged[warps];
    __shared__ float partial[warps][block_tokens][tile_rows];
    release_dependents();
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const bool scores = blockIdx.x >= p.routed.strips;
    const Bank& bank = scores ? p.shared : p.routed;
    const u32 strip = scores ? 0 : blockIdx.x;
    const u32 first = block_tokens * blockIdx.y, count = min(p.tokens - first, u32(block_tokens));
    Staged& own = staged[warp];
    if (lane < block_tokens) own.squares[lane] = 0.0f;
    __syncwarp();

    float sums[4] = {};
    with_layout(bank.weights.layout, [&]<class Tile>() {
#pragma unroll 1
        for (u32 index = warp; index < bank.weights.strip_tiles; index += warps) {
            Tile tile;
            tile.load(InGlobal{bank.weights.tile(strip, index)}, lane);
            const u32 column = index * tile_cols + 4 * lane;
            const float4 weight = load_columns(p.norm, column, p.hidden);
            await_inputs();
            own.fill(p, first, count, column, weight);
            __syncwarp();
#pragma unroll
            for (int step = 0; step < tile_steps; step += 2) {
                u32 a[4], b[4];
                ldmatrix(b, shared_address(&own.values[lane % 8][16 * step + lane / 8 * 8]));
                tile.decode(step, a);
                mma_bf16(sums, a, b[0], b[1]);
                tile.decode(step + 1, a);
                mma_bf16(sums, a, b[2], b[3]);
            }
            __syncwarp();
        }
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) partial[warp][2 * (lane % 4) + i % 2][lane / 4 + i / 2 * 8] = sums[i];
    await_inputs();
    __syncthreads();

    // Two warps for each token: one writes its logits, and the other this block's part of its row.
    const u32 token = warp % block_tokens;
    if (token >= count) return;
    const float squares = warp_sum<warps>(staged[lane % warps].squares[token]);
    const float scale = rsqrtf(__fdividef(squares, p.hidden) + p.epsilon);
    if (warp < block_tokens) {
        const u32 row = strip * tile_rows + lane;
        if (lane >= tile_rows || row >= bank.width) return;
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < warps; ++i) sum += partial[i][token][lane];
        bank.logits(first + token)[row] = sum * scale * bank.weights.row_scale(row);
    } else {
        auto* to = reinterpret_cast<uint2*>(p.normalised + u64(first + token) * p.padded_hidden());
        for (u32 quad = 32 * blockIdx.x + lane; 4 * quad < p.padded_hidden(); quad += 32 * gridDim.x) {
            to[quad] = weighted(load_columns(p.residual.row(first + token), 4 * quad, p.hidden),
                                load_columns(p.norm, 4 * quad, p.hidden), scale);
        }
    }
}

}  // namespace experts

EXPERTS_KERNEL(route, 32 * experts::warps, 2) { experts::route(p); }
