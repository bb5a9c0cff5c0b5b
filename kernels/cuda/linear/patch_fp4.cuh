// Linear by patches on sm_120a, for NVFP4 weights. One warp copies weights and one copies inputs,
// each into a ring of its own, and eight multiply them as they are with block-scaled FP4 mma.
//
// Each tile's 128 columns of input are one panel for each term (fp4/terms.cuh). A panel has 64 bytes
// of codes for each token, as the B fragments of two instructions for t = 0 to 3, and then each
// token's eight scales. Columns are in the order that costs the weights least.
#pragma once

#include "fp4/mma.cuh"
#include "linear/copiers.cuh"

constexpr u32 fp4_warps = 8, fp4_threads = 32 * fp4_warps + 128, fp4_shared_bytes = 99 << 10;
constexpr u32 fp4_tile_bytes = Tile<E2m1, SmallFloats>::bytes;

struct Fp4Parameters {
    PatchParameters patch;
    // What each token's terms leave out, to the end of the last panel.
    const float* token_scales;
    u32 terms;
};

// A tile as the A fragments of two instructions. Its words hold four columns of rows g and g + 8,
// and an instruction wants eight of one row that share a scale. So a lane joins the words that two
// lanes have for one step, and lanes with t < 2 take the first two of an instruction's four steps.
DEVICE void load_fp4_tile(InShared tile, Fp4Rows (&a)[2]) {
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    u32 scales[4];
    (tile + E2m1::bytes + 16 * g).read<4>(scales);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const InShared words = tile + 512 * half + 64 * g + t % 2 * 32 + t / 2 * 8;
        u32 left[2], right[2];
        words.read<2>(left);
        (words + 16).read<2>(right);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            a[half].codes[2 * i] = mask_or(left[i], 0x0f0f0f0f, right[i] << 4 & 0xf0f0f0f0);
            a[half].codes[2 * i + 1] = mask_or(right[i], 0xf0f0f0f0, left[i] >> 4 & 0x0f0f0f0f);
        }
        a[half].scales = __byte_perm(scales[2 * half], scales[2 * half + 1], t % 2 ? 0x7564 : 0x3120);
    }
}

// A whole warp gives a stage back to the copy engine, whose writes must not pass its loads.
DEVICE void leave_stage(Ring& ring) {
    publish_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.read().arrive();
    ring.advance();
}

template <int WarpStrips, int Tokens>
DEVICE void multiply_terms(Ring& weights, Ring& inputs, u32 terms, u32 warp,
                           float (&sums)[WarpStrips][Tokens / 8][4]) {
    const u32 lane = threadIdx.x % 32;
    Fp4Rows a[WarpStrips][2];
    weights.weights_in().wait(weights.lap);
#pragma unroll
    for (int strip = 0; strip < WarpStrips; ++strip) {
        load_fp4_tile({weights.address() + (warp * WarpStrips + strip) * fp4_tile_bytes}, a[strip]);
    }
    leave_stage(weights);
#pragma unroll 1
    do {
        inputs.inputs_in().wait(inputs.lap);
        const InShared panel = {inputs.address()};
#pragma unroll
        for (int eight = 0; eight < Tokens / 8; ++eight) {
            u32 codes[4], scales[2];
            (panel + 512 * eight + 16 * lane).read<4>(codes);
            (panel + 64 * (Tokens + eight) + lane / 4 * 8).read<2>(scales);
#pragma unroll
            for (int i = 0; i < 2 * WarpStrips; ++i) {
                const int half = i / WarpStrips, strip = i % WarpStrips;
                const Fp4Columns b = {{codes[2 * half], codes[2 * half + 1]}, scales[half]};
                mma_fp4(sums[strip][eight], a[strip][half], b);
            }
        }
        leave_stage(inputs);
    } while (--terms > 0);
}

template <int WarpStrips, int Tokens>
DEVICE void scale_tokens(const float* scales, float (&sums)[WarpStrips][Tokens / 8][4]) {
#pragma unroll
    for (int eight = 0; eight < Tokens / 8; ++eight) {
        const float2 pair = reinterpret_cast<const float2*>(scales)[4 * eight + threadIdx.x % 4];
#pragma unroll
        for (int i = 0; i < 4 * WarpStrips; ++i) sums[i / 4][eight][i % 4] *= i % 2 ? pair.y : pair.x;
    }
}

template <int WarpStrips, int Tokens, int WeightStages>
DEVICE void patches_by_fp4(const Fp4Parameters& p) {
    using Plan = Schedule<fp4_warps, WarpStrips, Tokens>;
    constexpr u32 panel_bytes = 72 * Tokens, stage_bytes = Plan::strips * fp4_tile_bytes;
    constexpr u32 weight_bytes = WeightStages * stage_bytes + Ring::barrier_bytes;
    static_assert(weight_bytes + 3 * panel_bytes + Ring::barrier_bytes <= fp4_shared_bytes);
    extern __shared__ __align__(128) u8 memory[];
    const u32 warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    Ring weights(shared_address(memory), weight_bytes, stage_bytes);
    Ring inputs(weights.start + weight_bytes, fp4_shared_bytes - weight_bytes, panel_bytes);
    weights.init(fp4_warps);
    inputs.init(fp4_warps);
    __syncthreads();
    release_dependents();

    if (warp >= fp4_warps) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        const Plan plan(p.patch);
        if (warp == fp4_warps) copy_weights(plan, weights, 0);
        if (threadIdx.x == 32 * (fp4_warps + 1)) copy_inputs(plan, inputs, panel_bytes, p.terms);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        Plan plan(p.patch);
        await_inputs();
        for (Piece piece; plan.next(piece);) {
            typename Plan::Sums sums = {};
#pragma unroll 1
            for (u32 index = piece.begin; index < piece.end; ++index) {
                multiply_terms<WarpStrips, Tokens>(weights, inputs, p.terms, warp, sums);
            }
            scale_tokens<WarpStrips, Tokens>(p.token_scales + piece.first_token, sums);
            plan.finish(piece, warp, sums);
        }
    }
}
