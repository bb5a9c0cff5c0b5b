// A ring of stages in shared memory, which some warps fill while others use them.
#pragma once

#include "common.cuh"

namespace experts {

struct Ring {
    static constexpr int most_stages = 8;
    // The barriers come first, and leave the stages aligned for wgmma.
    static constexpr u32 header_bytes = 1024;

    u32 start;
    u32 index = 0, lap = 0;

    // One thread calls this, before the block synchronises.
    DEVICE void prepare(u32 fillers, u32 users) const {
        for (int i = 0; i < 2 * most_stages; ++i) {
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(start + 8 * i), "r"(i % 2 ? users : fillers) : "memory");
        }
    }

    DEVICE u32 stage(u32 stage_bytes) const { return start + header_bytes + index * stage_bytes; }

    DEVICE void advance(u32 stages) {
        if (++index == stages) index = 0, lap ^= 1;
    }

    DEVICE void await_full() const { await(full(), lap); }

    DEVICE void await_empty() const { await(full() + 8, lap ^ 1); }

    // Counts this filler in once its copies have arrived.
    DEVICE void filled() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full()) : "memory");
    }

    DEVICE void used() const {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(full() + 8) : "memory");
    }

#if __CUDA_ARCH__ == 900
    // A copy by the copy engine, for which the stage then also waits.
    DEVICE void copy(u32 to, const void* from, u32 bytes) const {
        asm volatile(
            "mbarrier.expect_tx.shared.b64 [%3], %2;\n"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
            "l"(from), "r"(bytes), "r"(full())
            : "memory");
    }
#endif

private:
    DEVICE u32 full() const { return start + 16 * index; }

    static DEVICE void await(u32 barrier, u32 parity) {
        asm volatile("{ .reg .pred done; again:\n"
#if __CUDA_ARCH__ >= 900
                     "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
                     "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
                     "@!done bra again; }" ::"r"(barrier), "r"(parity)
                     : "memory");
    }
};

}  // namespace experts
