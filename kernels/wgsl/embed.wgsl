// Decodes each token's row of a table, if this shard has it. Work-items: chunks by tokens.
# include "lib/common.wgsl"
# include "lib/numbers.wgsl"
# include "lib/step.wgsl"
# include "lib/weights.wgsl"

struct Arguments {
    first_group: GroupOffset,
    shard: Shard,
    width: u32,
}

@group(0) @binding(0) var<storage> weights: array<vec4u>;
@group(0) @binding(1) var<storage> table: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;

fn run(group: vec3u, item: u32) {
    start_decoding(item);
    let chunk = group.x * GROUP + item;
    let id = token_id(group.y);
    // Below the shard's first, it wraps around.
    let held = id / 16u - args.shard.first_row_block;
    if chunk >= args.shard.chunks || held >= args.shard.row_blocks {
        return;
    }
    let row = weight_row(held, id % 16u);
    let fours = decode(load_chunk(row, chunk), row);
    let start = 8u * (group.y * args.shard.chunks + chunk);
    let cols = chunk * CHUNK + vec4(0u, 1u, 2u, 3u);
# for four in range(8)
    output[start + {{ four }}u] = select(vec4f(), fours[{{ four }}], cols + {{ 4 * four }}u < vec4(args.width));
# endfor
}
