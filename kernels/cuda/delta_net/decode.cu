// The whole delta net for decode spans, in its recurrent form: a block per value head and span. The
// state is read once, while the projection before it still runs, and written at most once.
//
// The state, in registers, first takes its backlog or the accepted drafts from the journal. Then it
// takes the span's committed tokens, and is stored. It goes on through the new drafts, whose updates
// replace the journal and are not stored in the state.
#include "delta_net/delta_net.cuh"

namespace delta {

constexpr int threads = 512;
constexpr int row_lanes = 8;

DEVICE void copy_async4(u32 to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

DEVICE float dot(float4 a, float4 b, float sum) {
    return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

// What a token does to the state: S = alpha S + change ⊗ key.
template <int Width>
struct alignas(16) Update {
    float key[Width];
    float change[Width];
    float alpha;
};

// One head's record of one draft.
template <int Width>
struct Entry {
    Update<Width> update;
    // The convolution's input.
    float raw[3][Width];
};

// Updates that the stored state still lacks. One is a sixtieth of the state's size, so a plain step
// adds to these while there is room, and stores the state only when there is none.
template <int Width>
struct Backlog {
    static constexpr u32 room = 3;
    Update<Width> updates[room];
    u32 count;
};

// The backlog follows the head's history, and the journal follows that.
template <int Width>
DEVICE Backlog<Width>* backlog(const Parameters& p, u32 slot, u32 head) {
    return reinterpret_cast<Backlog<Width>*>(p.history<Width>(slot, head, query, p.taps - 1));
}

template <int Width>
DEVICE Entry<Width>* journal(const Parameters& p, u32 slot, u32 head) {
    return reinterpret_cast<Entry<Width>*>(backlog<Width>(p, slot, head) + 1);
}

// A token in shared memory. Its readout from the state later replaces its value.
template <int Width>
struct alignas(16) Token {
    float parts[4][Width];
    float alpha, beta;
    // What those two are made from.
    float a, b;
};

// One channel of the convolution, loaded before the new inputs exist. A channel of the gate is one
// with a single tap and no history.
template <int Width, int Taps>
struct Channel {
    float past[Taps - 1], taps[Taps];
    float* history;
    const float* input;

    // `index` counts through a head's query, key, value and gate.
    DEVICE void load(const Parameters& p, const SpanRecord& span, u32 head, u32 index) {
        const u32 part = index / Width, column = index % Width;
        *this = {.taps = {1.0f}};
        if (column >= p.dim(min(part, u32(value)))) return;
        if (part == gate) {
            input = p.z.row(span.row) + head * p.value_dim + column;
            return;
        }
        const u32 channel = p.first_channel(part, head) + column;
        input = p.qkv.row(span.row) + channel;
        history = p.history<Width>(span.slot, head, part, 0) + column;
        const Entry<Width>* entries = journal<Width>(p, span.slot, head);
#pragma unroll
        for (int age = 0; age < Taps; ++age) taps[age] = p.tap(channel, age);
#pragma unroll
        for (int age = 0; age < Taps - 1; ++age) {
            const float* from = age < span.accepted
                                    ? &entries[span.accepted - 1 - age].raw[part][column]
                                    : history + 3 * Width * (age - span.accepted);
            past[age] = age + 1 < p.taps && span.start > 0 ? *from : 0.0f;
        }
    }

    DEVICE void save_history(const Parameters& p) const {
#pragma unroll
        for (int age = 0; age < Taps - 1; ++age) {
            if (history && age + 1 < p.taps) history[3 * Width * age] = past[age];
        }
    }

    DEVICE float advance(float newest) {
        float sum = 0.0f;
#pragma unroll
        for (int age = Taps - 2; age >= 0; --age) {
            sum = fmaf(past[age], taps[age + 1], sum);
            past[age] = age == 0 ? newest : past[age - 1];
        }
        return silu(fmaf(newest, taps[0], sum));
    }

    // Copies need no registers, so all the span's inputs travel at once.
    DEVICE void fetch(const Parameters& p, const SpanRecord& span, u32 index,
                      Token<Width>* tokens) const {
        const u32 part = index / Width, column = index % Width;
        const u64 stride = part == gate ? p.z.stride : p.qkv.stride;
#pragma unroll 1
        for (u32 token = 0; input && token < span.length; ++token)
            copy_async4(shared_address(&tokens[token].parts[part][column]), input + token * stride);
    }

    // Convolves the span in place.
    DEVICE void run(const Parameters& p, const SpanRecord& span, u32 index, Token<Width>* tokens,
                    Entry<Width>* entries) {
        const u32 part = index / Width, column = index % Width;
        if (span.committed() == 0) save_history(p);
#pragma unroll 1
        for (u32 token = 0; token < span.length; ++token) {
            const float raw = input ? tokens[token].parts[part][column] : 0.0f;
            tokens[token].parts[part][column] = advance(raw);
            if (token + 1 == span.committed()) save_history(p);
            if (token >= span.committed() && part != gate)
                entries[token - span.committed()].raw[part][column] = raw;
        }
    }
};

// The 32 values of the state that a thread holds at a time. Eight lanes share a row.
template <int Width>
struct Slice {
    static constexpr int quads = Width / 4 / row_lanes;
    static constexpr int rows = 8 / quads;
    static constexpr int block_rows = rows * threads / row_lanes;

    float4 values[rows][quads];
    u32 pass = 0;

    DEVICE u32 row(int index) const {
        return pass * block_rows + index * (threads / row_lanes) + threadIdx.x / row_lanes;
    }

    DEVICE static u32 quad(int index) { return index * row_lanes + threadIdx.x % row_lanes; }

    DEVICE void load(const float4* state, bool fresh) {
#pragma unroll
        for (int r = 0; r < rows; ++r) {
#pragma unroll
            for (int i = 0; i < quads; ++i)
                values[r][i] = fresh ? float4{} : __ldcg(state + row(r) * (Width / 4) + quad(i));
        }
    }

    DEVICE void store(float4* state) const {
#pragma unroll
        for (int r = 0; r < rows; ++r) {
#pragma unroll
            for (int i = 0; i < quads; ++i) state[row(r) * (Width / 4) + quad(i)] = values[r][i];
        }
    }

    DEVICE void apply(const float* key, const float (&change)[rows], float alpha) {
#pragma unroll
        for (int i = 0; i < quads; ++i) {
            const float4 k = reinterpret_cast<const float4*>(key)[quad(i)];
#pragma unroll
            for (int r = 0; r < rows; ++r) {
                const float4 old = values[r][i];
                const float c = change[r];
                values[r][i] = {fmaf(c, k.x, alpha * old.x), fmaf(c, k.y, alpha * old.y),
                                fmaf(c, k.z, alpha * old.z), fmaf(c, k.w, alpha * old.w)};
            }
        }
    }

    DEVICE void replay(const Update<Width>* updates, u32 count) {
#pragma unroll 1
        for (u32 index = 0; index < count; ++index) {
            float change[rows];
#pragma unroll
            for (int r = 0; r < rows; ++r) change[r] = updates[index].change[row(r)];
            apply(updates[index].key, change, updates[index].alpha);
        }
    }

    // The query is applied to the old state, so that both products share one round of shuffles.
    // The token's update goes to `noted`, unless that is null.
    DEVICE void advance(const Parameters& p, Token<Width>& token, Update<Width>* noted,
                        bool applies) {
        const auto* queries = reinterpret_cast<const float4*>(token.parts[query]);
        const auto* keys = reinterpret_cast<const float4*>(token.parts[key]);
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
        const float alpha = token.alpha;
        qk = warp_sum<row_lanes>(qk);
        float change[rows], readout[rows];
#pragma unroll
        for (int r = 0; r < rows; ++r) {
            const float expected = alpha * key_scale * warp_sum<row_lanes>(by_key[r]);
            change[r] = token.beta * key_scale * (token.parts[value][row(r)] - expected);
            readout[r] =
                query_scale * fmaf(change[r], qk, alpha * warp_sum<row_lanes>(by_query[r]));
        }
        __syncwarp();
#pragma unroll
        for (int r = 0; r < rows; ++r) {
            token.parts[value][row(r)] = readout[r];
            if (noted) noted->change[row(r)] = change[r];
        }
        if (noted && threadIdx.x < Width) {
            noted->key[threadIdx.x] = token.parts[key][threadIdx.x];
            noted->alpha = alpha;
        }
        if (applies) apply(token.parts[key], change, alpha);
    }
};

// Starts to bring a backlog to shared memory, whole: to read its count first would take longer.
template <int Width>
DEVICE void copy_backlog(Backlog<Width>* to, const Backlog<Width>* from, bool fresh) {
    static_assert(sizeof(Backlog<Width>) <= 16 * threads);
    if (16 * threadIdx.x >= sizeof(Backlog<Width>)) return;
    copy_async16(shared_address(to) + 16 * threadIdx.x,
                 reinterpret_cast<const uint4*>(from) + threadIdx.x, !fresh);
}

// Brings the accepted updates, since this block will write over them, and waits for those or the backlog.
template <int Width>
DEVICE void fetch_updates(Update<Width>* to, const Entry<Width>* entries, u32 count) {
    constexpr u32 pieces = sizeof(Update<Width>) / 16;
    for (u32 at = threadIdx.x; at < count * pieces; at += threads) {
        copy_async16(shared_address(to) + 16 * at,
                     reinterpret_cast<const uint4*>(&entries[at / pieces]) + at % pieces);
    }
    copy_async_commit();
    copy_async_wait<0>();
    __syncthreads();
}

// In a `Plain` step every span is one token, with no drafts to verify or accept.
template <int Width, int Taps, bool Plain>
DEVICE void decode(const Parameters& p) {
    extern __shared__ __align__(16) u8 memory[];
    __shared__ float norm[Width];
    __shared__ Backlog<Width>* stored;
    __shared__ float* output;
    constexpr int rounds = 4 * Width / threads;

    release_dependents();
    const u32 head = blockIdx.x, column = threadIdx.x % Width;
    if (head >= p.value_heads) return await_inputs();
    SpanRecord span = p.spans[blockIdx.y];
    if (Plain) span.length = 1, span.drafts = span.accepted = 0;
    auto* tokens = reinterpret_cast<Token<Width>*>(memory);
    auto* updates = reinterpret_cast<Update<Width>*>(tokens + span.length);
    // A step with drafts leaves no backlog, so the updates to replay are of one kind or the other.
    auto& owed = *reinterpret_cast<Backlog<Width>*>(updates);
    if (span.accepted == 0) copy_backlog(&owed, backlog<Width>(p, span.slot, head), span.start == 0);
    auto* state = reinterpret_cast<float4*>(p.state<Width>(span.slot, head));
    Entry<Width>* entries = journal<Width>(p, span.slot, head);
    // Registers are short, so these wait in shared memory.
    if (threadIdx.x < p.value_dim) copy_async4(shared_address(norm + column), p.norm + column);
    if (threadIdx.x == 0) {
        stored = backlog<Width>(p, span.slot, head);
        output = p.output.row(span.row) + head * p.value_dim;
    }
    const u32 own = threads - 1 - threadIdx.x;
    if (own < span.length) {
        copy_async4(shared_address(&tokens[own].alpha), p.decay + head);
        copy_async4(shared_address(&tokens[own].beta), p.dt_bias + head);
    }
    Slice<Width> slice;
    // With drafts, a wide head's convolution leaves no registers for the state until it is done.
    constexpr bool early = Plain || rounds == 1;
    Channel<Width, Taps> channels[rounds];
#pragma unroll
    for (int i = 0; i < rounds; ++i) channels[i].load(p, span, head, i * threads + threadIdx.x);
    if (early) slice.load(state, span.start == 0);
    // A plain step has no registers for this until its convolution is done.
    if (!Plain) fetch_updates(updates, entries, span.accepted);
    const auto catch_up = [&] { slice.replay(updates, span.accepted ? span.accepted : owed.count); };
    if (early && !Plain) catch_up();

    await_inputs();
    if (own < span.length) {
        copy_async4(shared_address(&tokens[own].a), p.a.row(span.row + own) + head);
        copy_async4(shared_address(&tokens[own].b), p.b.row(span.row + own) + head);
    }
#pragma unroll
    for (int i = 0; i < rounds; ++i) channels[i].fetch(p, span, i * threads + threadIdx.x, tokens);
    copy_async_commit();
    copy_async_wait<0>();
#pragma unroll
    for (int i = 0; i < rounds; ++i)
        channels[i].run(p, span, i * threads + threadIdx.x, tokens, entries);
    if (own < span.length) {
        Token<Width>& token = tokens[own];
        token.alpha = __expf(token.alpha * softplus(token.a + token.beta));
        token.beta = sigmoid(token.b);
    }
    __syncthreads();

    if (Plain) catch_up();
    const bool defers = Plain && span.start > 0 && owed.count < owed.room;
#pragma unroll 1
    for (; slice.pass < Width / slice.block_rows; ++slice.pass) {
        if (slice.pass > 0 || !early) {
            slice.load(state, span.start == 0);
            catch_up();
        }
        if (span.committed() == 0) slice.store(state);
#pragma unroll 1
        for (u32 token = 0; token < span.length; ++token) {
            const bool is_draft = token >= span.committed();
            Update<Width>* noted = defers ? &stored->updates[owed.count] : nullptr;
            if (is_draft) noted = &entries[token - span.committed()].update;
            slice.advance(p, tokens[token], noted, !defers);
            if (token + 1 == span.committed() && !defers) slice.store(state);
        }
    }
    if (threadIdx.x == 0) stored->count = defers ? owed.count + 1 : 0;
    __syncthreads();

#pragma unroll 1
    for (u32 token = threadIdx.x / Width; token < span.length; token += threads / Width) {
        const float* readout = tokens[token].parts[value];
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < Width; i += 32)
            squares += readout[i + column % 32] * readout[i + column % 32];
        const float scale = rsqrtf(__fdividef(warp_sum(squares), p.value_dim) + p.norm_epsilon);
        if (column < p.value_dim) {
            output[token * p.output.stride + column] =
                readout[column] * scale * norm[column] * tokens[token].parts[gate][column];
        }
    }
}

}  // namespace delta

// In a plain step, the common shape fits two blocks to a multiprocessor, so that one loads while
// the other stores.
#define DECODE_KERNEL(name, plain, width, taps, blocks)                                \
    extern "C" __global__ void __launch_bounds__(delta::threads, blocks)               \
        delta_##name##_##width##_##taps(const __grid_constant__ delta::Parameters p) { \
        delta::decode<width, taps, plain>(p);                                          \
    }
#define DECODE_KERNELS(width, taps, blocks) \
    DECODE_KERNEL(decode, true, width, taps, blocks) DECODE_KERNEL(verify, false, width, taps, 1)

DECODE_KERNELS(128, 4, 2)
DECODE_KERNELS(128, 8, 1)
DECODE_KERNELS(256, 4, 1)
DECODE_KERNELS(256, 8, 1)
