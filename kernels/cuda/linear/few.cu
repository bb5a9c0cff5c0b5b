// A whole Linear in one kernel, for up to eight tokens whose inputs fit in shared memory.
//
// A block owns some strips, and each warp streams an equal run of their tiles from global memory
// straight into registers. The norm's divisor is applied to the products, so the input is read once.

#include "linear/input.cuh"
#include "linear/products.cuh"

constexpr int warps = 16, threads = 32 * warps;

struct Parameters {
    Products products;
    Input input;
    // How far each warp's prefetches run ahead of its loads.
    u32 lead_bytes;
    u32 release_bytes;
};

struct Shared {
    // Each token's bf16 row. The 16 spare bytes keep rows in different banks.
    u8* inputs;
    u32 row_bytes;
    // [token][warp]
    float* squares;
    // [strip + warp][token][g]: a warp's sums for rows g and g + 8 of a strip.
    float2* sums;

    DEVICE Shared(u32 tokens, u32 strip_tiles) {
        extern __shared__ uint4 memory[];
        inputs = reinterpret_cast<u8*>(memory);
        row_bytes = 2 * tile_cols * strip_tiles + 16;
        squares = reinterpret_cast<float*>(inputs + tokens * row_bytes);
        sums = reinterpret_cast<float2*>(squares + tokens * warps);
    }
};

// Each thread has `Batch` reads in flight: waiting for L2 is most of what this costs.
template <int Batch, bool Normed>
DEVICE void stage(const Input& input, u32 token, u32 padded, const Shared& shared) {
    float squares = 0.0f;
    for (u32 first = 8 * threadIdx.x; first < padded; first += 8 * threads * Batch) {
        Eight values[Batch], weights[Batch];
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
            const u32 col = first + 8 * threads * i;
            values[i] = Eight::at(input.rows.row(token), col, input.cols);
            if (Normed) weights[i] = Eight::at(input.norm, col, input.cols);
        }
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
            const u32 col = first + 8 * threads * i;
            if (col >= padded) break;
            if (Normed) squares += values[i].squares();
            *reinterpret_cast<uint4*>(shared.inputs + token * shared.row_bytes + 2 * col) =
                (Normed ? values[i] * weights[i] : values[i]).to_bf16();
        }
    }
    if (Normed) {
        squares = warp_sum(squares);
        if (threadIdx.x % 32 == 0) shared.squares[token * warps + threadIdx.x / 32] = squares;
    }
}

template <class Tile>
DEVICE void multiply(const Tile& tile, u32 inputs, float (&sums)[4]) {
    // Scaling a group's sums is cheaper than scaling its weights, and exact.
    constexpr int group = Tile::Scales::steps;
    constexpr bool scale_sums = !Tile::Scales::has_minima && group > 1;
    float part[4];
    u32 a[4], b[4];
#pragma unroll
    for (int step = 0; step < tile_steps; ++step) {
        if (step % 2 == 0) ldmatrix(b, inputs + 32 * step);
        if constexpr (scale_sums) {
            if (step % group == 0) part[0] = part[1] = part[2] = part[3] = 0.0f;
            tile.levels(step, a);
            mma_bf16(part, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
            if (step % group != group - 1) continue;
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[i] = fmaf(part[i], tile.scale(step, i / 2), sums[i]);
        } else {
            tile.decode(step, a);
            mma_bf16(sums, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
        }
    }
}

// Two blocks fit on a multiprocessor where kernels overlap: this one's and the next one's.
extern "C" __global__ void __launch_bounds__(threads, __CUDA_ARCH__ >= 900 ? 2 : 1)
    linear_few(const __grid_constant__ Parameters p) {
    const Segment& segment = p.products.own_segment();
    const Packed& matrix = segment.matrix;
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    const u32 tokens = p.products.tokens, strip_tiles = matrix.strip_tiles;

    const u32 block = blockIdx.x - segment.first_block;
    const u32 least = matrix.strips / segment.blocks, longer = matrix.strips % segment.blocks;
    const u32 first_strip = block * least + min(block, longer), strips = least + (block < longer);
    const u32 run = (strips * strip_tiles + warps - 1) / warps;
    const u32 begin = min(warp * run, strips * strip_tiles);
    const u8* weights = matrix.tile(first_strip, begin);
    u32 bytes_left = min(run, strips * strip_tiles - begin) * matrix.tile_bytes;

    const u32 lead = max(p.lead_bytes / matrix.tile_bytes, 2) * matrix.tile_bytes;
    if (lane == 0 && bytes_left > 0) prefetch_weights(weights, min(lead, bytes_left));
    p.input.prefetch_norm();
    if (bytes_left <= p.release_bytes) release_dependents();
    await_inputs();

    const Shared shared(tokens, strip_tiles);
    for (u32 token = 0; token < tokens; ++token) {
        if (p.input.norm) {
            stage<2, true>(p.input, token, strip_tiles * tile_cols, shared);
        } else {
            stage<5, false>(p.input, token, strip_tiles * tile_cols, shared);
        }
    }
    __syncthreads();

    const u32 inputs = shared_address(shared.inputs) +
                       min(lane % 8, tokens - 1) * shared.row_bytes + lane / 8 * 16;
    const u32 own_token = lane % 4 * 2;
    u32 slot = ((begin / strip_tiles + warp) * tokens + own_token) * 8 + lane / 4;
    u32 index = begin % strip_tiles;
    if (bytes_left > 0) with_layout(matrix.layout, [&]<class Tile>() {
        // Wide tiles have no registers for a second one, and enough in flight without it.
        constexpr bool doubled = Tile::bytes <= 1536;
        Tile tile, next;
        if (doubled) next.load(InGlobal{weights}, lane);
        float sums[4] = {};
#pragma unroll 1
        do {
            if (lane == 0 && bytes_left > lead) prefetch_weights(weights + lead, Tile::bytes);
            // The next kernel's prefetches take over where this one's end. Any sooner, and L2
            // would have dropped them again.
            if (bytes_left <= p.release_bytes) release_dependents();
            if (doubled) tile = next; else tile.load(InGlobal{weights}, lane);
            weights += Tile::bytes;
            bytes_left -= Tile::bytes;
            if (doubled && bytes_left > 0) next.load(InGlobal{weights}, lane);
            multiply(tile, inputs + 2 * tile_cols * index, sums);
            if (++index == strip_tiles || bytes_left == 0) {
                if (own_token < tokens) shared.sums[slot] = {sums[0], sums[2]};
                if (own_token + 1 < tokens) shared.sums[slot + 8] = {sums[1], sums[3]};
                sums[0] = sums[1] = sums[2] = sums[3] = 0.0f;
                slot += tokens * 8;
                index = 0;
            }
        } while (bytes_left > 0);
    });
    __syncthreads();

    for (u32 item = threadIdx.x; item < strips * tokens * 8; item += threads) {
        const u32 g = item % 8, token = item / 8 % tokens, strip = item / 8 / tokens;
        const RowPair rows(p.products, segment, first_strip + strip, g);
        float upper = 0.0f, lower = 0.0f, factor = 1.0f;
        for (u32 from = strip * strip_tiles / run; from * run < (strip + 1) * strip_tiles; ++from) {
            const float2 part = shared.sums[item + from * tokens * 8];
            upper += part.x;
            lower += part.y;
        }
        if (p.input.norm) {
            float squares = 0.0f;
#pragma unroll
            for (int from = 0; from < warps; ++from) squares += shared.squares[token * warps + from];
            factor = p.input.inverse_rms(squares);
        }
        if (p.products.finish == Finish::handed_on) {
            u8* to = p.products.next.at(token, 8 * (first_strip + strip)) + 2 * g;
            rows.hand_on(to, upper * factor, lower * factor);
        } else {
            float* to = rows.output + token * p.products.output.stride;
            rows.write(p.products.finish, to, true, upper * factor, lower * factor);
        }
    }
}
