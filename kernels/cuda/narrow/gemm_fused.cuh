// The INT8 GEMM of steps that are too short to repay expand.cu: each warp rounds its tile of weights
// in registers, to the same bytes.
#pragma once

#include "narrow/gemm_mma.cuh"
#include "narrow/rotation.cuh"

struct RoundedInRegisters {
    static constexpr u32 max_tile_bytes = max_quantised_tile_bytes;

    static DEVICE ByteTile read(const DeviceMatrix& matrix, InShared memory) {
        return weights_to_int8(matrix, memory);
    }
};
