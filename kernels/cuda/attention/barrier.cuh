// Barriers in shared memory and the bulk copies that complete on them, from sm_90 on.
#pragma once

#include "common.cuh"

struct Barrier {
    u64 state;

    // The block must synchronise before anything else uses it.
    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    // Arrives, and holds the phase open until the bytes have been copied.
    DEVICE void arrive_with_copy(u32 to, const void* from, u32 bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, "
            "[%0];" ::"r"(shared_address(this)),
            "r"(to), "l"(from), "r"(bytes)
            : "memory");
    }

    // Waits for the end of a phase. On a new barrier, parity 1 has already ended.
    DEVICE void wait(u32 parity) {
        asm volatile(
            "{\n.reg .pred ended;\n"
            "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
            "@!ended bra again;\n}" ::"r"(shared_address(this)),
            "r"(parity)
            : "memory");
    }
};

// Lets the tensor cores and the copy engine see this thread's stores to shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barriers 1 to 15, for `Threads` of a block's threads.
template <u32 Threads>
DEVICE void named_sync(u32 name) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}

template <u32 Threads>
DEVICE void named_arrive(u32 name) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}
