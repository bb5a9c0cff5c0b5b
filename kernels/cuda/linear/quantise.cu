// Normalises a Linear's input and rounds it to FP4 terms, in the layout that gemm_fp4.cuh describes.
// A block takes one token.

#include "fp4/terms.cuh"
#include "linear/input.cuh"

constexpr u32 threads = 256;

struct Parameters {
    LinearInput input;
    u8* packed_input;
    float* token_scales;
    // In each input tile.
    u32 tokens;
    u32 terms;
};

// Sixteen neighbouring lanes have the 128 columns of a tile, and two have each step of 16.
struct Slice {
    u32 tile, step = threadIdx.x / 2 % 8, odd = threadIdx.x % 2;
    // The step's columns 4 * `odd` to 3 more, and those 8 further on, times the norm's weights.
    float x[8];
    float squares = 0.0f;

    DEVICE Slice(const LinearInput& input, u32 first_tile) : tile(first_tile + threadIdx.x / 16) {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const u32 col = 128 * tile + 16 * step + 8 * half + 4 * odd;
            float4 four = {};
            if (col < input.cols) four = four_at(input.rows.row(blockIdx.x) + col);
            squares += sum_of_squares(four);
            if (col < input.cols && input.norm) four = four * four_at(input.norm + col);
            float* to = x + 4 * half;
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
        }
    }

    DEVICE void multiply(float factor) {
#pragma unroll
        for (float& value : x) value *= factor;
    }
};

DEVICE u32 tiles_of(const LinearInput& input) { return (input.cols + 127) / 128; }

// The whole row's largest magnitude and its norm, which are needed before any of it is rounded.
struct RowStats {
    float peak = 0.0f;
    // What the norm multiplies by. A NaN in the row is passed on here, since FP4 has none.
    float factor;

    DEVICE explicit RowStats(const LinearInput& input) {
        __shared__ float2 partials[threads / 32];
        float squares = 0.0f;
#pragma unroll 2
        for (u32 first = 0; first < tiles_of(input); first += threads / 16) {
            const Slice slice(input, first);
            squares += slice.squares;
            peak = fmaxf(peak, peak_of(slice.x));
        }
        const float2 own = {warp_sum(squares), warp_max(peak)};
        if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = own;
        __syncthreads();
        const float2 partial = partials[threadIdx.x % (threads / 32)];
        squares = warp_sum<threads / 32>(partial.x);
        peak = warp_max<threads / 32>(partial.y);
        factor = isnan(squares) || isinf(peak) ? NAN
                 : input.norm                  ? input.inverse_rms(squares)
                                               : 1.0f;
    }
};

extern "C" __global__ void __launch_bounds__(threads) linear_quantise_fp4(const Parameters p) {
    release_dependents();
    await_inputs();
    const u32 tiles = tiles_of(p.input), token = blockIdx.x % p.tokens;
    const RowStats row(p.input);
    const Fp4Unit unit(row.peak);
    if (threadIdx.x == 0) p.token_scales[blockIdx.x] = unit.value() * row.factor;
    for (u32 first = 0; first < tiles; first += threads / 16) {
        Slice slice(p.input, first);
        slice.multiply(unit.inverse());
        // Of an instruction's four steps, lanes with t < 2 have the first two.
        const u32 instruction = slice.step / 4, lanes = slice.step / 2 % 2, second = slice.step % 2;
        const u32 word = 4 * (2 * lanes + slice.odd) + 2 * instruction + second;
        const u32 group = 4 * instruction + 2 * second + lanes;
        const u64 before = u64(blockIdx.x / p.tokens) * tiles + slice.tile;
        u8* input_tile = p.packed_input + before * p.terms * 72 * p.tokens;
        for (u32 index = 0; index < p.terms; ++index, input_tile += 72 * p.tokens) {
            const Term term = take_term(slice.x);
            if (slice.tile >= tiles) continue;
            reinterpret_cast<u32*>(input_tile)[16 * token + word] = term.codes;
            if (!slice.odd) input_tile[64 * p.tokens + 8 * token + group] = term.scale;
        }
    }
}
