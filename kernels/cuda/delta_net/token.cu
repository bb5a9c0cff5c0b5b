// The whole delta net for spans of one token: a block per value head and span. The state is read
// once, while the projection before it still runs, and written once.
#include "delta_net/delta_net.cuh"

namespace delta {

constexpr int threads = 512;
constexpr int row_lanes = 8;

DEVICE float dot(float4 a, float4 b, float sum) {
    return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

// One channel of the convolution, loaded before the new input exists.
template <int Width, int Taps>
struct Channel {
    float past[Taps - 1];
    float newest_tap, sum;
    float* history;
    const float* input;

    DEVICE void load(const Parameters& p, const SpanRecord& span, u32 head, u32 index) {
        const u32 part = index / Width, column = index % Width;
        input = nullptr;
        if (part > value || column >= p.dim(part)) return;
        const u32 channel = p.first_channel(part, head) + column;
        input = p.qkv.row(span.row) + channel;
        history = p.history<Width>(span.slot, head, part, 0) + column;
        newest_tap = p.tap(channel, 0);
        sum = 0.0f;
#pragma unroll
        for (int age = 0; age < Taps - 1; ++age) {
            past[age] = age + 1 < p.taps && span.start > 0 ? history[3 * Width * age] : 0.0f;
            sum = fmaf(past[age], p.tap(channel, age + 1), sum);
        }
    }

    DEVICE float advance(const Parameters& p) const {
        if (!input) return 0.0f;
        const float newest = *input;
#pragma unroll
        for (int age = 0; age < Taps - 1; ++age) {
            if (age + 1 < p.taps) history[3 * Width * age] = age == 0 ? newest : past[age - 1];
        }
        return silu(fmaf(newest, newest_tap, sum));
    }
};

// The 32 values of the state that a thread holds at a time. Eight lanes share a row.
template <int Width>
struct Slice {
    static constexpr int quads = Width / 4 / row_lanes;
    static constexpr int rows = 8 / quads;
    static constexpr int block_rows = rows * threads / row_lanes;

    float4 values[rows][quads];

    DEVICE static u32 row(int pass, int index) {
        return pass * block_rows + index * (threads / row_lanes) + threadIdx.x / row_lanes;
    }

    DEVICE static u32 quad(int index) { return index * row_lanes + threadIdx.x % row_lanes; }

    DEVICE void load(const float4* state, int pass, bool fresh) {
#pragma unroll
        for (int r = 0; r < rows; ++r) {
#pragma unroll
            for (int i = 0; i < quads; ++i) {
                values[r][i] =
                    fresh ? float4{} : __ldcg(state + row(pass, r) * (Width / 4) + quad(i));
            }
        }
    }

    // The query is applied to the old state, so that both products share one round of shuffles.
    DEVICE void advance(const Parameters& p, const float (&inputs)[3][Width], float kept,
                        float strength, int pass, float4* state, float* recalled) const {
        const auto* queries = reinterpret_cast<const float4*>(inputs[query]);
        const auto* keys = reinterpret_cast<const float4*>(inputs[key]);
        float qq = 0.0f, kk = 0.0f, qk = 0.0f, by_query[rows] = {}, by_key[rows] = {};
#pragma unroll
        for (int i = 0; i < quads; ++i) {
            const float4 q = queries[quad(i)], k = keys[quad(i)];
            qq = dot(q, q, qq), kk = dot(k, k, kk), qk = dot(q, k, qk);
#pragma unroll
            for (int r = 0; r < rows; ++r) {
                by_query[r] = dot(values[r][i], q, by_query[r]);
                by_key[r] = dot(values[r][i], k, by_key[r]);
            }
        }
        const float query_scale = rsqrtf((warp_sum<row_lanes>(qq) + p.length_epsilon) * p.key_dim);
        const float key_scale = rsqrtf(warp_sum<row_lanes>(kk) + p.length_epsilon);
        qk = warp_sum<row_lanes>(qk);
        float change[rows];
#pragma unroll
        for (int r = 0; r < rows; ++r) {
            const float expected = kept * key_scale * warp_sum<row_lanes>(by_key[r]);
            change[r] = strength * key_scale * (inputs[value][row(pass, r)] - expected);
            recalled[row(pass, r)] =
                query_scale * fmaf(change[r], qk, kept * warp_sum<row_lanes>(by_query[r]));
        }
#pragma unroll
        for (int i = 0; i < quads; ++i) {
            const float4 k = keys[quad(i)];
#pragma unroll
            for (int r = 0; r < rows; ++r) {
                const float4 old = values[r][i];
                const float c = change[r];
                state[row(pass, r) * (Width / 4) + quad(i)] = {
                    fmaf(c, k.x, kept * old.x), fmaf(c, k.y, kept * old.y),
                    fmaf(c, k.z, kept * old.z), fmaf(c, k.w, kept * old.w)};
            }
        }
    }
};

template <int Width, int Taps>
DEVICE void token(const Parameters& p) {
    __shared__ __align__(16) float inputs[3][Width];
    __shared__ float recalled[Width];
    __shared__ float kept, strength;
    constexpr int rounds = (3 * Width + threads - 1) / threads;

    release_dependents();
    const u32 head = blockIdx.x, column = threadIdx.x;
    if (head >= p.value_heads) return await_inputs();
    const SpanRecord span = p.spans[blockIdx.y];
    auto* state = reinterpret_cast<float4*>(p.state<Width>(span.slot, head));
    Slice<Width> slice;
    slice.load(state, 0, span.start == 0);
    Channel<Width, Taps> channels[rounds];
#pragma unroll
    for (int i = 0; i < rounds; ++i) channels[i].load(p, span, head, i * threads + threadIdx.x);
    const bool writes = column < p.value_dim;
    const float norm = writes ? p.norm[column] : 0.0f;
    const float decay = p.decay[head], dt_bias = p.dt_bias[head];

    await_inputs();
    const float z = writes ? p.z.row(span.row)[head * p.value_dim + column] : 0.0f;
    if (threadIdx.x == threads - 1) {
        const float a = p.a.row(span.row)[head], b = p.b.row(span.row)[head];
        kept = __expf(decay * softplus(a + dt_bias));
        strength = sigmoid(b);
    }
#pragma unroll
    for (int i = 0; i < rounds; ++i) {
        const u32 index = i * threads + threadIdx.x;
        if (index < 3 * Width) inputs[index / Width][index % Width] = channels[i].advance(p);
    }
    __syncthreads();

#pragma unroll 1
    for (int pass = 0; pass < Width / slice.block_rows; ++pass) {
        if (pass > 0) slice.load(state, pass, span.start == 0);
        slice.advance(p, inputs, kept, strength, pass, state, recalled);
    }
    __syncthreads();

    if (column >= Width) return;
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < Width; i += 32)
        squares += recalled[i + column % 32] * recalled[i + column % 32];
    const float scale = rsqrtf(__fdividef(warp_sum(squares), p.value_dim) + p.norm_epsilon);
    if (writes) {
        p.output.row(span.row)[head * p.value_dim + column] =
            recalled[column] * scale * norm * silu(z);
    }
}

}  // namespace delta

// The common shape fits two blocks to a multiprocessor, so that one loads while the other stores.
#define TOKEN_KERNEL(width, taps, blocks)                                           \
    extern "C" __global__ void __launch_bounds__(delta::threads, blocks)            \
        delta_token_##width##_##taps(const __grid_constant__ delta::Parameters p) { \
        delta::token<width, taps>(p);                                               \
    }

TOKEN_KERNEL(128, 4, 2)
TOKEN_KERNEL(128, 8, 1)
TOKEN_KERNEL(256, 4, 1)
TOKEN_KERNEL(256, 8, 1)
