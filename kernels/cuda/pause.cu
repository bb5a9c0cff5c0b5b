// Holds the card while the host enqueues a profiled step, so that no kernel's time includes a wait
// for the host.
#include "common.cuh"

DEVICE u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void pause_card(const u64 nanoseconds) {
    for (const u64 start = now(); now() - start < nanoseconds;) __nanosleep(1000);
}
