// Rotates inputs and rounds them to INT8, for a Linear and for experts.

#include "narrow/quantise.cuh"
#include "narrow/rotation.cuh"

extern "C" __global__ void __launch_bounds__(quantise_threads)
    linear_quantise_int8(const QuantiseBytesParameters p) {
    quantise_bytes<int8_group_tiles>(p, [](float (&x)[16], uint4& codes) {
        return inputs_to_int8<int8_group_tiles>(x, codes);
    });
}

struct ExpertRows {
    // In bf16, with `stride` values each: a multiple of 16.
    const u16* rows;
    u8* records;
    u32 count, stride;
};

// Experts gather their tokens, so each tile of each row becomes a record of its own.
extern "C" __global__ void __launch_bounds__(quantise_threads)
    experts_quantise_int8(const ExpertRows p) {
    release_dependents();
    await_inputs();
    const u32 tiles = (p.stride + tile_cols - 1) / tile_cols, step = threadIdx.x % 8;
    const u32 index = blockIdx.x * quantise_tiles + threadIdx.x / 8, row = index / tiles;
    const u32 col = index % tiles * tile_cols + 16 * step;
    float x[16] = {};
    if (row < p.count && col < p.stride) {
        unpack_eight(p.rows + u64(row) * p.stride + col, x);
        unpack_eight(p.rows + u64(row) * p.stride + col + 8, x + 8);
    }
    uint4 codes;
    const float scale = inputs_to_int8<1>(x, codes);
    if (row >= p.count) return;
    InputRecord& record = reinterpret_cast<InputRecord*>(p.records)[index];
    record.steps[step] = codes;
    if (step == 0) record.scale = scale;
}
