// What the delta net's kernels share.

typedef struct {
    uint key_heads, value_heads;
    uint key_dim, value_dim;
    // A value head reads key head `head / key_run % key_heads`.
    uint key_run;
    // Runs of 16 that a query or key is padded to; a power of two.
    uint runs;
    uint taps;
    // The width of a convolved row: padded queries, padded keys, values, then `a` and `b`.
    uint mixed_stride;
    // The entries that a journal has room for.
    uint drafts;
    Columns qkv, z, a, b;
} DeltaNetArgument;

// `mixed` holds the convolution's outputs. A span's rows of it are those of its accepted journal entries,
// and then its tokens'.
INLINE uint first_mixed_row(Span span) { return span.first_row + span.accepted_before; }
