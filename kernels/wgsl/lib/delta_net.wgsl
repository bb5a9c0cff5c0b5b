// What the delta net's kernels share.

struct DeltaNetArgument {
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
    // A value head reads key head `head / key_run % key_heads`.
    key_run: u32,
    // Runs of 16 that a query or key is padded to; a power of two.
    runs: u32,
    taps: u32,
    // The width of a convolved row: padded queries, padded keys, values, then `a` and `b`.
    mixed_stride: u32,
    // The entries that a journal has room for.
    drafts: u32,
    qkv: Columns,
    z: Columns,
    a: Columns,
    b: Columns,
}
