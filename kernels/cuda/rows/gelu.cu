// Ends a Linear with a GELU, in place. It maps the rows' padding from zero to zero.
#include "common.cuh"

struct Parameters {
    float4* values;
    u64 quads;
    u32 by_tanh;
};

extern "C" __global__ void __launch_bounds__(256) rows_gelu(const Parameters p) {
    release_dependents();
    await_inputs();
    const u64 index = u64{blockIdx.x} * blockDim.x + threadIdx.x;
    if (index >= p.quads) return;
    const auto gelu = [&](float x) {
        // (1 + tanh u) / 2 is the sigmoid of 2u, and u = sqrt(2 / pi) (x + 0.044715 x³).
        return x * (p.by_tanh ? sigmoid(1.59576912f * fmaf(0.044715f * x, x * x, x))
                              : fmaf(erff(0.707106781f * x), 0.5f, 0.5f));
    };
    const float4 four = p.values[index];
    p.values[index] = {gelu(four.x), gelu(four.y), gelu(four.z), gelu(four.w)};
}
