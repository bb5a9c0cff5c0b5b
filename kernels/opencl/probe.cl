// Reads memory and does next to nothing else, to measure the device's bandwidth.

#define READS 16

KERNEL read_all(global const uint4 *restrict data, global uint *restrict sink) {
    data += get_group_id(0) * READS * GROUP + get_local_id(0);
    uint4 bits = 0;
#pragma unroll
    for (uint i = 0; i < READS; i++) bits |= data[i * GROUP];
    // The data is zero, but the compiler cannot know.
    if (bits.x | bits.y | bits.z | bits.w) *sink = 1;
}
