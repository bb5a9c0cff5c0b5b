// Keeps the rows that picks ask about.
#include "tables.cuh"

struct Parameters {
    View input;
    View output;
    const PickRecord* picks;
};

// Grid: picks, then pieces of a row.
extern "C" __global__ void __launch_bounds__(256) gather(const Parameters p) {
    release_dependents();
    const u32 row = p.picks[blockIdx.x].row;
    const u32 column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    await_inputs();
    if (column < p.output.stride) {
        *reinterpret_cast<float4*>(p.output.row(blockIdx.x) + column) =
            *reinterpret_cast<const float4*>(p.input.row(row) + column);
    }
}
