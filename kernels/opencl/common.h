// What every unit needs. The host puts its definitions, the unit's headers and its source into one
// text. It defines GROUP, the work-items in a group, and SUB_GROUPS and HALF where they are offered.

#if defined(SUB_GROUPS) && defined(cl_khr_subgroups)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#ifdef HALF
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)

// Columns that are decoded together. A buffer's rows are padded with zeros to whole chunks.
#define CHUNK 32

// A chunk of a GEMM's inputs in half precision: `values * scale`, with no value past 1.
typedef struct {
    uint4 values[4];
    float scale;
} HalfChunk;

// Stands for minus infinity among scores, where its differences would be NaN.
#define LOWEST -1e30f

// Some columns of each row of a buffer.
typedef struct {
    uint stride;
    uint start;
} Columns;

INLINE uint offset_of(Columns columns, uint row) { return row * columns.stride + columns.start; }

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exp(-x)); }

INLINE float silu(float x) { return x * sigmoid(x); }

// (1 + tanh(u)) / 2 is sigmoid(2u).
INLINE float gelu_tanh(float x) { return x * sigmoid(M_2_SQRTPI_F * M_SQRT2_F * (x + 0.044715f * x * x * x)); }

INLINE float sum4(float4 x) { return (x.x + x.y) + (x.z + x.w); }

INLINE float sum16(float16 x) { return sum4((x.lo.lo + x.lo.hi) + (x.hi.lo + x.hi.hi)); }

// The sum of `value` over the group. `shared` holds GROUP values, and is in use until the next barrier.
INLINE float group_sum(float value, local float *shared) {
    float sum = 0.0f;
#ifdef SUB_GROUPS
    value = sub_group_reduce_add(value);
    if (get_sub_group_local_id() == 0) shared[get_sub_group_id()] = value;
    SYNC();
    for (uint i = 0; i < get_num_sub_groups(); i++) sum += shared[i];
#else
    const uint item = get_local_id(0);
    shared[item] = value;
    SYNC();
    if (item < 16) {
        for (uint i = item + 16; i < GROUP; i += 16) value += shared[i];
        shared[item] = value;
    }
    SYNC();
    for (uint i = 0; i < 16; i++) sum += shared[i];
#endif
    return sum;
}
