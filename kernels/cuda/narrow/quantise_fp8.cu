// Rounds a Linear's input to E4M3.

#include "fp4/terms.cuh"
#include "narrow/quantise.cuh"

extern "C" __global__ void __launch_bounds__(quantise_threads)
    linear_quantise_fp8(const QuantiseBytesParameters p) {
    quantise_bytes<1>(p, [](float (&x)[16], uint4& codes) {
        float peak = 0.0f;
#pragma unroll
        for (float value : x) peak = fmaxf(peak, fabsf(value));
        // The largest value is then exact, and an outlier's error would outweigh all the others.
        const float scale = fmaxf(warp_max<8>(peak) * (1.0f / 448.0f), 0x1p-120f);
        const float inverse = __fdividef(1.0f, scale);
        const auto pair = [&](int i) { return pack_e4m3(x[i] * inverse, x[i + 8] * inverse); };
        const auto quad = [&](int i) { return pair(i) | pair(i + 1) << 16; };
        codes = {quad(0), quad(2), quad(4), quad(6)};
        return scale;
    });
}
