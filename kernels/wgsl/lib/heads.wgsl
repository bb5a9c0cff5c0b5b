// What attention's kernels share. A quad is four consecutive values. crates/gpu/src/ops/attention.rs
// describes the blocks of the KV cache.

const QUADS = {{ quads }}u;

const LOOKS_TO_END_OF_EMBEDS = 1u;
const LOOKS_TO_END_OF_SPAN = 2u;

struct KvBlockLayout {
    // For kernels that are not compiled for it.
    format: u32,
    block_bytes: u32,
    // The byte where the scales begin in a block.
    scales: u32,
}

struct HeadsArgument {
    heads: u32,
    // Query heads for each KV head.
    gqa_ratio: u32,
    dim: u32,
    // The KV heads that these allocations hold.
    first_kv_head: u32,
    kv_heads: u32,
    lookahead: u32,
    // Zero without one.
    window: u32,
    keys: KvBlockLayout,
    values: KvBlockLayout,
}

// The block of one of a span's pages, for a KV head that counts from `first_kv_head`.
fn block_of(span: Span, page: u32, kv_head: u32) -> u32 {
    let pages = select(span.block_table, span.window_table, args.heads.window > 0u);
    return table[pages + page] * args.heads.kv_heads + kv_head;
}

# for cache, format in caches
// The quads under one scale.
const {{ cache | upper }}_GROUP = {{ {"int8": 16, "nvfp4": 4}[format] or 128 }}u;
# endfor

// Where a quad of a position is among a block's quads.
fn keys_place(position: u32, quad: u32) -> u32 {
    return quad * PAGE + position;
}

fn values_place(position: u32, quad: u32) -> u32 {
    return position * QUADS + quad;
}
