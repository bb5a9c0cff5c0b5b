// The GEMM of weights that are bytes in memory, by the card's best instruction. It comes with a long
// block tile and a short one, whose tokens differ between cards.
#pragma once

#if HAS_WGMMA

#include "narrow/gemm_wgmma.cuh"

#define BYTE_GEMM_BOUNDS __launch_bounds__(byte_wgmma_threads, 1) __cluster_dims__(pair_blocks)

// 256 rows by 256 or 128 tokens.
template <class Numbers, bool Long>
DEVICE void byte_gemm(const GemmParameters& p) {
    byte_gemm_wgmma<Numbers, Long ? 256 : 128>(p);
}

#else

#include "narrow/gemm_mma.cuh"

#define BYTE_GEMM_BOUNDS __launch_bounds__(byte_mma_threads, 1)

// 256 rows by 128 tokens, or 128 by 64.
template <class Numbers, bool Long>
DEVICE void byte_gemm(const GemmParameters& p) {
    byte_gemm_mma<Numbers, StoredBytes, Long ? 2 : 1, Long ? 128 : 64>(p);
}

#endif
