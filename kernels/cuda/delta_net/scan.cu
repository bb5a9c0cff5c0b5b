// The serial part of the chunked form. Value rows of a state never mix, so each warp keeps 16 of
// them in its accumulators from the first chunk to the last. Every product is transposed, which
// makes each result the next one's left operand without a trip through memory.
#include "delta_net/chunk.cuh"

namespace delta {

constexpr int scan_threads = 128;

template <int Width>
constexpr int stage_count = Width == 128 ? 4 : 2;

template <int Width>
struct Stage {
    Head<Width> queries, keys;
    Tile<tile_columns> values;
    Solved solved;
};

template <typename T>
DEVICE void start_copy(T& to, const T& from) {
    const u32 target = shared_address(&to) + 16 * threadIdx.x;
    const uint4* source = reinterpret_cast<const uint4*>(&from) + threadIdx.x;
#pragma unroll
    for (int piece = 0; piece < sizeof(T) / 16; piece += scan_threads) {
        if (piece + scan_threads <= sizeof(T) / 16 || piece + threadIdx.x < sizeof(T) / 16) {
            copy_async16(target + 16 * piece, source + piece);
        }
    }
}

// Columns 16 * `step` onwards of some accumulators, as a left operand.
template <int Tiles>
DEVICE void to_operand(u32 (&a)[4], const float (&c)[Tiles][4], int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float* pair = &c[2 * step + i / 2][i % 2 * 2];
        a[i] = pack_f16(pair[0], pair[1]);
    }
}

// Fragments of rows 16 * `half` onwards and columns 16 * `step` onwards: two for each 8 rows.
template <bool Transposed, typename Rows>
DEVICE void load_fragments(u32 (&to)[4], Rows& rows, int half, int step) {
    const u32 lane = threadIdx.x % 32;
    const u32 address =
        shared_address(&rows.piece(16 * half + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
    if (Transposed) {
        ldmatrix_transposed(to, address);
    } else {
        ldmatrix(to, address);
    }
}

// sum += a * (rows of tokens)ᵀ, for one step of 16 along the rows.
template <typename Rows>
DEVICE void add_product(float (&sum)[4][4], const u32 (&a)[4], Rows& rows, int step,
                        int first_half = 0) {
#pragma unroll
    for (int half = first_half; half < 2; ++half) {
        u32 b[4];
        load_fragments<false>(b, rows, half, step);
        mma_f16(sum[2 * half], a, b[0], b[1]);
        mma_f16(sum[2 * half + 1], a, b[2], b[3]);
    }
}

// sum += left * lowerᵀ, where `lower` has nothing above its diagonal.
DEVICE void add_triangular(float (&sum)[4][4], const float (&left)[4][4],
                           Tile<chunk_tokens>& lower) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
        u32 a[4];
        to_operand(a, left, step);
        add_product(sum, a, lower, step, step);
    }
}

DEVICE void scale_tokens(float (&to)[4][4], const float (&from)[4][4],
                         const float (&factors)[chunk_tokens]) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
        const float2 factor = reinterpret_cast<const float2*>(factors)[4 * n + threadIdx.x % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) to[n][i] = from[n][i] * (i % 2 ? factor.y : factor.x);
    }
}

DEVICE u32 transpose(u32 fragment) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
    return fragment;
}

template <int Width>
DEVICE void advance(float (&state)[Width / 8][4], Stage<Width>& stage, u16* output) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    float errors[4][4] = {}, readout[4][4] = {};
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
        u32 a[4];
        to_operand(a, state, step);
        add_product(errors, a, stage.keys, step);
        add_product(readout, a, stage.queries, step);
    }
    scale_tokens(errors, errors, stage.solved.alpha);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        u32 values[4];
        load_fragments<true>(values, stage.values, half, warp);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = unpack_f16(values[i]);
            float* error = &errors[2 * half + i / 2][i % 2 * 2];
            error[0] = pair.x - error[0], error[1] = pair.y - error[1];
        }
    }
    float changes[4][4] = {}, lasting[4][4];
    add_triangular(changes, errors, stage.solved.inverse);

    const float alpha = stage.solved.alpha[chunk_tokens - 1];
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) state[i / 4][i % 4] *= alpha;
    scale_tokens(lasting, changes, stage.solved.lasting);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        u32 a[4];
        to_operand(a, lasting, half);
#pragma unroll
        for (int step = 0; step < Width / 16; ++step) {
            u32 b[4];
            load_fragments<true>(b, stage.keys, half, step);
            mma_f16(state[2 * step], a, b[0], b[2]);
            mma_f16(state[2 * step + 1], a, b[1], b[3]);
        }
    }

    scale_tokens(readout, readout, stage.solved.alpha);
    add_triangular(readout, changes, stage.solved.scores);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
        *reinterpret_cast<uint2*>(output +
                                  readout_place(8 * n + lane / 4, 16 * warp + 2 * (lane % 4))) = {
            transpose(pack_bf16(readout[n][0], readout[n][1])),
            transpose(pack_bf16(readout[n][2], readout[n][3]))};
    }
}

// A block per 64 value rows, value head and span.
template <int Width>
DEVICE void scan(const Parameters& p) {
    extern __shared__ __align__(128) u8 memory[];
    auto* stages = reinterpret_cast<Stage<Width>*>(memory);
    constexpr int ahead = stage_count<Width> - 1;

    const u32 head = blockIdx.y, key_head = p.key_head(head), lane = threadIdx.x % 32;
    const SpanRecord span = p.spans[blockIdx.z];
    const u32 row = tile_columns * blockIdx.x + threadIdx.x / 32 * 16 + lane / 4;
    auto* saved =
        reinterpret_cast<float2*>(p.state<Width>(span.slot, head) + row * Width) + lane % 4;
    float state[Width / 8][4];
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
        const float2 pair = span.start > 0 ? saved[i / 2 * 4 + i % 2 * 4 * Width] : float2{};
        state[i / 2][i % 2 * 2] = pair.x, state[i / 2][i % 2 * 2 + 1] = pair.y;
    }

    const auto values = [&](u32 index) -> Tile<tile_columns>& {
        return convolved<Width>(p, span.first_piece + index, value, head).tiles[blockIdx.x];
    };
    const auto fetch = [&](u32 index) {
        if (index < span.pieces) {
            Stage<Width>& stage = stages[index % stage_count<Width>];
            const u32 chunk = span.first_piece + index;
            start_copy(stage.queries, convolved<Width>(p, chunk, query, key_head));
            start_copy(stage.keys, convolved<Width>(p, chunk, key, key_head));
            start_copy(stage.values, values(index));
            start_copy(stage.solved, solved(p, chunk, head));
        }
        copy_async_commit();
    };

    await_inputs();
    release_dependents();
    for (u32 index = 0; index < ahead; ++index) fetch(index);
    for (u32 index = 0; index < span.pieces; ++index) {
        copy_async_wait<ahead - 1>();
        __syncthreads();
        fetch(index + ahead);
        advance(state, stages[index % stage_count<Width>], reinterpret_cast<u16*>(&values(index)));
    }
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
        saved[i / 2 * 4 + i % 2 * 4 * Width] = {state[i / 2][i % 2 * 2],
                                                state[i / 2][i % 2 * 2 + 1]};
    }
}

}  // namespace delta

#define SCAN_KERNEL(width)                                                \
    extern "C" __global__ void __launch_bounds__(delta::scan_threads, 1)  \
        delta_scan_##width(const __grid_constant__ delta::Parameters p) { \
        delta::scan<width>(p);                                            \
    }

SCAN_KERNEL(128)
SCAN_KERNEL(256)
