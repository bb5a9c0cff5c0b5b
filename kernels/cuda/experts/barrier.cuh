// A barrier in shared memory that can also wait for asynchronous copies.
#pragma once

#include "common.cuh"

namespace experts {

struct Barrier {
    u32 address;

    DEVICE void prepare(u32 arrivals) const {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ == 900
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
    }

    // Needed before the same bytes are prepared again.
    DEVICE void retire() const {
        asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(address) : "memory");
    }

    DEVICE void arrive() const {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                     : "memory");
    }

    // Arrives once this thread's copies have.
    DEVICE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
    }

#if __CUDA_ARCH__ == 900
    // A copy by the copy engine, for which the barrier then also waits.
    DEVICE void copy(u32 to, const void* from, u32 bytes) const {
        asm volatile(
            "mbarrier.expect_tx.shared.b64 [%3], %2;\n"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
            "[%3];" ::"r"(to),
            "l"(from), "r"(bytes), "r"(address)
            : "memory");
    }
#endif

    // A whole warp starts a copy, and then each lane calls `arrive_after_copies`.
    DEVICE void copy_together(u32 to, const u8* from, u32 bytes) const {
#if __CUDA_ARCH__ == 900
        if (threadIdx.x % 32 == 0) copy(to, from, bytes);
#else
        for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 512)
            copy_async16(to + at, from + at);
#endif
    }

    // Waits for the end of the round that has this parity.
    DEVICE void await(u32 parity) const {
        asm volatile(
            "{ .reg .pred done; again:\n"
#if __CUDA_ARCH__ >= 900
            "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
            "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
            "@!done bra again; }" ::"r"(address),
            "r"(parity)
            : "memory");
    }
};

}  // namespace experts
