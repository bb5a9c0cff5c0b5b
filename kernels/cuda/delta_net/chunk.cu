// The stages of the chunked form that treat all chunks at once.
#include "delta_net/chunk.cuh"

namespace delta {

// One channel's convolution over a chunk, into a column of `to`.
template <int Width, int Taps>
DEVICE void convolve_channel(const Parameters& p, const Chunk& chunk, u32 part, u32 head,
                             float (&to)[chunk_tokens][Width]) {
    const u32 column = threadIdx.x, channel = p.first_channel(part, head) + column;
    float taps[Taps], window[Taps - 1 + chunk_tokens];
#pragma unroll
    for (int age = 0; age < Taps; ++age) taps[age] = p.tap(channel, age);
    const float* input = p.qkv.row(chunk.row) + channel;
#pragma unroll
    for (int age = 0; age < Taps - 1; ++age) {
        const float* past = chunk.offset > 0
                                ? input - (age + 1) * p.qkv.stride
                                : p.history<Width>(chunk.span.slot, head, part, age) + column;
        const bool exists = age + 1 < p.taps && chunk.span.start + chunk.offset > 0;
        window[Taps - 2 - age] = exists ? *past : 0.0f;
    }
#pragma unroll
    for (int token = 0; token < chunk_tokens; ++token, input += p.qkv.stride) {
        window[Taps - 1 + token] = token < chunk.length ? *input : 0.0f;
    }
#pragma unroll
    for (int token = 0; token < chunk_tokens; ++token) {
        float sum = 0.0f;
#pragma unroll
        for (int age = 0; age < Taps; ++age)
            sum = fmaf(taps[age], window[Taps - 1 + token - age], sum);
        to[token][column] = silu(sum);
    }
}

// A block per head of `qkv` and chunk, with a thread per channel.
template <int Width, int Taps>
DEVICE void convolve(const Parameters& p) {
    __shared__ __align__(16) float values[chunk_tokens][Width];
    release_dependents();
    const u32 heads = 2 * p.key_heads + p.value_heads, chunk_index = blockIdx.x / heads;
    const Chunk chunk(p, chunk_index);
    const u32 part = min(blockIdx.x % heads / p.key_heads, u32(value));
    const u32 index = blockIdx.x % heads - part * p.key_heads;
    // Any value head that reads this key head has a copy of its history.
    const u32 head = part == value || p.tiled ? index : index * (p.value_heads / p.key_heads);

    await_inputs();
    if (threadIdx.x < p.dim(part)) {
        convolve_channel<Width, Taps>(p, chunk, part, head, values);
    } else {
        for (int token = 0; token < chunk_tokens; ++token) values[token][threadIdx.x] = 0.0f;
    }
    __syncthreads();

    constexpr int lanes = Width / 8;
    Head<Width>& to = convolved<Width>(p, chunk_index, part, index);
#pragma unroll
    for (int first = 0; first < chunk_tokens; first += 8) {
        const u32 token = first + threadIdx.x / lanes, piece = threadIdx.x % lanes;
        const auto* from = reinterpret_cast<const float4*>(&values[token][8 * piece]);
        const float4 a = from[0], b = from[1];
        const float squares = a.x * a.x + a.y * a.y + a.z * a.z + a.w * a.w + b.x * b.x +
                              b.y * b.y + b.z * b.z + b.w * b.w;
        const float s = part == value ? 1.0f : rsqrtf(warp_sum<lanes>(squares) + p.length_epsilon);
        to.piece(token, piece) = {pack_f16(s * a.x, s * a.y), pack_f16(s * a.z, s * a.w),
                                  pack_f16(s * b.x, s * b.y), pack_f16(s * b.z, s * b.w)};
    }
}

// K Kᵀ and Q Kᵀ on and under the diagonal. A dot product may take its terms in any order, so each
// lane's fragments are one 16-byte load.
template <int Width>
DEVICE void gram(Head<Width>& queries, Head<Width>& keys, float (&kk)[2][4][4],
                 float (&qk)[2][4][4]) {
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll 4
    for (int piece = t; piece < t + Width / 8; piece += 4) {
        uint4 q[4], k[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            q[i] = queries.piece(8 * i + g, piece), k[i] = keys.piece(8 * i + g, piece);
        }
        const auto add = [](float (&sum)[4], uint4 upper, uint4 lower, uint4 b) {
            mma_f16(sum, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
            mma_f16(sum, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
        };
#pragma unroll
        for (int m = 0; m < 2; ++m) {
#pragma unroll
            for (int n = 0; n < 2 * m + 2; ++n) {
                add(kk[m][n], k[2 * m], k[2 * m + 1], k[n]);
                add(qk[m][n], q[2 * m], q[2 * m + 1], k[n]);
            }
        }
    }
}

// A warp per chunk and value head.
template <int Width>
DEVICE void solve(const Parameters& p) {
    __shared__ __align__(16) float all_mixing[4][chunk_tokens][chunk_tokens + 4];
    release_dependents();
    const u32 lane = threadIdx.x % 32, head = 4 * blockIdx.y + threadIdx.x / 32;
    const Chunk chunk(p, blockIdx.x);
    await_inputs();
    if (head >= p.value_heads) return;
    auto& mixing = all_mixing[threadIdx.x / 32];
    Solved& to = solved(p, blockIdx.x, head);

    float logarithm = 0.0f, beta = 0.0f;
    if (lane < chunk.length) {
        const float a = p.a.row(chunk.row + lane)[head] + p.dt_bias[head];
        // A decay of exp(-60) already erases everything, and more would cost the running sum its
        // precision.
        logarithm = fmaxf(p.decay[head] * softplus(a), -60.0f);
        beta = sigmoid(p.b.row(chunk.row + lane)[head]);
    }
    float kk[2][4][4] = {}, qk[2][4][4] = {};
    gram(convolved<Width>(p, blockIdx.x, query, p.key_head(head)),
         convolved<Width>(p, blockIdx.x, key, p.key_head(head)), kk, qk);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(all_lanes, logarithm, distance);
        if (lane >= distance) logarithm += earlier;
    }
    to.alpha[lane] = __expf(logarithm);
    to.lasting[lane] = __expf(__shfl_sync(all_lanes, logarithm, 31) - logarithm);

#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
        const u32 row = 8 * eighth + lane / 4, m = eighth / 2, first = eighth % 2 * 2;
        const float own = __shfl_sync(all_lanes, logarithm, row);
        const float own_beta = __shfl_sync(all_lanes, beta, row);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            const u32 column = 8 * n + 2 * (lane % 4);
            float scores[2] = {};
#pragma unroll
            for (int i = 0; i < 2 && n <= eighth; ++i) {
                const float since = own - __shfl_sync(all_lanes, logarithm, column + i);
                const float alpha = column + i <= row ? __expf(since) : 0.0f;
                mixing[row][column + i] = own_beta * alpha * kk[m][n][first + i];
                scores[i] = alpha * qk[m][n][first + i];
            }
            *reinterpret_cast<u32*>(to.scores.at(row, column)) = pack_f16(scores[0], scores[1]);
        }
    }
    __syncwarp();

    // Forward substitution, with a column of the inverse in each lane.
    float inverse[chunk_tokens];
#pragma unroll
    for (int row = 0; row < chunk_tokens; ++row) {
        float entry = row == lane ? beta : 0.0f;
#pragma unroll
        for (int earlier = 0; earlier < row; ++earlier)
            entry -= mixing[row][earlier] * inverse[earlier];
        inverse[row] = entry;
        *to.inverse.at(row, lane) = pack_f16(entry, 0.0f);
    }
}

// Moves the span's last inputs into one value head's history.
template <int Width>
DEVICE void save_history(const Parameters& p, const SpanRecord& span, u32 head) {
    for (u32 index = threadIdx.x; index < 3 * Width; index += blockDim.x) {
        const u32 part = index / Width, column = index % Width;
        if (column >= p.dim(part)) continue;
        const u32 channel = p.first_channel(part, head) + column;
        const auto history = [&](u32 age) {
            return p.history<Width>(span.slot, head, part, age) + column;
        };
        // Oldest first, since a short span keeps some of the younger entries.
        for (u32 age = p.taps - 1; age-- > 0;) {
            *history(age) = age < span.length ? p.qkv.row(span.row + span.length - 1 - age)[channel]
                            : span.start > 0  ? *history(age - span.length)
                                              : 0.0f;
        }
    }
}

// The gated norm. A block per value head and chunk, with four tokens to each of its eight warps.
template <int Width>
DEVICE void epilogue(const Parameters& p) {
    constexpr int each = Width / 32;
    release_dependents();
    const u32 head = blockIdx.x % p.value_heads, chunk_index = blockIdx.x / p.value_heads;
    const u32 lane = threadIdx.x % 32, first = threadIdx.x / 32 * 4;
    const Chunk chunk(p, chunk_index);
    const auto* from = reinterpret_cast<const u16*>(&convolved<Width>(p, chunk_index, value, head));
    await_inputs();

    float readout[4][each], z[4][each], norm[each];
#pragma unroll
    for (int i = 0; i < each; ++i) {
        const u32 column = 32 * i + lane;
        norm[i] = column < p.value_dim ? p.norm[column] : 0.0f;
#pragma unroll
        for (int t = 0; t < 4; ++t) {
            const bool exists = column < p.value_dim && first + t < chunk.length;
            readout[t][i] =
                __uint_as_float(exists ? from[readout_place(first + t, column)] << 16 : 0);
            z[t][i] = exists ? p.z.row(chunk.row + first + t)[head * p.value_dim + column] : 0.0f;
        }
    }
#pragma unroll
    for (int t = 0; t < 4; ++t) {
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < each; ++i) squares += readout[t][i] * readout[t][i];
        // The queries have not been divided by the root of their size yet.
        const float mean = __fdividef(warp_sum(squares), p.value_dim);
        const float scale = rsqrtf(mean + p.norm_epsilon * p.key_dim);
        float* output = p.output.row(chunk.row + first + t) + head * p.value_dim;
#pragma unroll
        for (int i = 0; i < each; ++i) {
            if (32 * i + lane < p.value_dim && first + t < chunk.length) {
                output[32 * i + lane] = readout[t][i] * scale * norm[i] * silu(z[t][i]);
            }
        }
    }
    if (chunk.offset == 0) save_history<Width>(p, chunk.span, head);
}

}  // namespace delta

#define CHUNK_KERNEL(name, threads, blocks, ...)                    \
    extern "C" __global__ void __launch_bounds__(threads, blocks)   \
        delta_##name(const __grid_constant__ delta::Parameters p) { \
        delta::__VA_ARGS__(p);                                      \
    }

CHUNK_KERNEL(convolve_128_4, 128, 8, convolve<128, 4>)
CHUNK_KERNEL(convolve_128_8, 128, 8, convolve<128, 8>)
CHUNK_KERNEL(convolve_256_4, 256, 4, convolve<256, 4>)
CHUNK_KERNEL(convolve_256_8, 256, 4, convolve<256, 8>)
CHUNK_KERNEL(solve_128, 128, 3, solve<128>)
CHUNK_KERNEL(solve_256, 128, 3, solve<256>)
CHUNK_KERNEL(epilogue_128, 256, 3, epilogue<128>)
CHUNK_KERNEL(epilogue_256, 256, 1, epilogue<256>)
