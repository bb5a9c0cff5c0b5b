// The experts' grouped GEMM in INT8. Each warp rounds its tile of weights in registers.

// It has only the `mma` form, and cards with wgmma never launch it.
#undef HAS_WGMMA
#define HAS_WGMMA 0
#define INT8_GROUPS

#include "experts/grouped_gemm.cuh"
#include "narrow/numbers.cuh"
#include "narrow/rotation.cuh"

namespace experts {

// A row of inputs is an `InputRecord` for each tile. A stage has the tokens' codes, which take as
// much as one half does in bf16, and then their scales.
struct Int8Inputs {
    const InputRecord* records;
    u32 k_tiles, stage, half_bytes;

    static DEVICE u32 bytes(u32 half_bytes) { return half_bytes + 4 * max_tokens; }

    DEVICE Int8Inputs(const ExpertWeights& projection, u32 tile, u32 stage, u32 half_bytes)
        : records(reinterpret_cast<const InputRecord*>(projection.inputs) + tile),
          k_tiles(projection.weights.k_tiles),
          stage(stage),
          half_bytes(half_bytes) {}

    DEVICE void copy(u32 first, u32 token, u32 row) const {
        const InputRecord& record = records[u64(row) * k_tiles];
        const u32 step = threadIdx.x % 16;
        if (step < tile_steps) {
            copy_async16(stage + codes_offset(first + token, step), record.steps + step);
        } else if (step == tile_steps) {
            const u32 to = stage + half_bytes + scale_offset(first + token);
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(&record.scale)
                         : "memory");
        }
    }

    static DEVICE void multiply(const DeviceMatrix& matrix, u32 warp, u32 count, u32 stage,
                                u32 half_bytes, int&, Sums& sums) {
        const InShared memory = {stage + bytes(half_bytes) + warp * matrix.tile_bytes};
        const ByteTile tiles[1] = {weights_to_int8(matrix, memory)};
        multiply_bytes<Int8Numbers, 16>(tiles, stage, stage + half_bytes, count, &sums);
    }
};

}  // namespace experts

EXPERTS_KERNEL(grouped_int8, experts::threads, 1) { experts::grouped_gemm<experts::Int8Inputs>(p); }
