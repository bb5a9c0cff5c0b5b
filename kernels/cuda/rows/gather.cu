// Gathers the rows whose logits are wanted, or hidden states of the previous step for the MTP pass.
#include "tables.cuh"

struct Parameters {
    View input;
    View output;
    const LogitsRecord* requests;
    // Null, or the previous step's row that each token takes.
    const u32* previous_rows;
    // Of an input row.
    u32 width;
    u32 group;
};

// Grid: x is output rows, y is pieces of a row.
extern "C" __global__ void __launch_bounds__(256) rows_gather(const Parameters p) {
    release_dependents();
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    const u32 first =
        p.previous_rows ? p.previous_rows[blockIdx.x] : p.requests[blockIdx.x].first_row(p.group);
    const float* from = p.input.row(first + column / p.width) + column % p.width;
    await_inputs();
    if (column < p.group * p.width) p.output.row(blockIdx.x)[column] = *from;
}
