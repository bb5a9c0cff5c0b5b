// Keeps the rows that picks ask about, or recalls rows of the step before.
#include "tables.cuh"

struct Parameters {
    View input;
    View output;
    const PickRecord* picks;
    // Null, or the row that each token recalls.
    const u32* recalls;
    // Of an input row.
    u32 width;
    u32 group;
};

// Grid: output rows, then pieces of a row.
extern "C" __global__ void __launch_bounds__(256) rows_gather(const Parameters p) {
    release_dependents();
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    const u32 first = p.recalls ? p.recalls[blockIdx.x] : p.picks[blockIdx.x].first_row(p.group);
    const float* from = p.input.row(first + column / p.width) + column % p.width;
    await_inputs();
    if (column < p.group * p.width) p.output.row(blockIdx.x)[column] = *from;
}
