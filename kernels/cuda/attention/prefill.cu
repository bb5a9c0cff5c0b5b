// Attention for spans of several tokens, over the queries and pages that append.cu has written.
#if HAS_WGMMA
#include "attention/prefill_wgmma.cuh"
#else
#include "attention/prefill_mma.cuh"
#endif

#define PREFILL(storage, packed, Width)                             \
    extern "C" __global__ void __launch_bounds__(threads, 1)        \
        attention_prefill_##storage##_##Width(const Parameters p) { \
        prefill<packed, Width>(p);                                  \
    }
#define PREFILLS(Width) PREFILL(bf16, false, Width) PREFILL(packed, true, Width)
FOR_EACH_WIDTH(PREFILLS)
