// One group sorts the pairs into `tiles` routes, each an expert and `tile_rows` of its pairs. Unused
// places hold NO_ROW. The order within an expert varies, but no result depends on it.
# include "lib/common.wgsl"

const MOST_EXPERTS = 1024u;

struct Arguments {
    first_group: GroupOffset,
    count: u32,
    experts: u32,
    tile_rows: u32,
    tiles: u32,
}

@group(0) @binding(0) var<storage> pairs: array<vec2u>;
@group(0) @binding(1) var<storage, read_write> routes: array<u32>;

// Each expert's number of pairs, and then the place for its next one.
var<workgroup> next: array<atomic<u32>, MOST_EXPERTS>;

fn run(group: vec3u, item: u32) {
    let words = 1u + args.tile_rows;
    for (var expert = item; expert < args.experts; expert += GROUP) {
        atomicStore(&next[expert], 0u);
    }
    for (var word = item; word < args.tiles * words; word += GROUP) {
        routes[word] = NO_ROW;
    }
    storageBarrier();
    workgroupBarrier();
    for (var pair = item; pair < args.count; pair += GROUP) {
        atomicAdd(&next[pairs[pair].x], 1u);
    }
    workgroupBarrier();
    if item == 0u {
        var place = 0u;
        for (var expert = 0u; expert < args.experts; expert++) {
            let rows = atomicExchange(&next[expert], place);
            place += (rows + args.tile_rows - 1u) / args.tile_rows * args.tile_rows;
        }
    }
    workgroupBarrier();
    for (var pair = item; pair < args.count; pair += GROUP) {
        let expert = pairs[pair].x;
        let place = atomicAdd(&next[expert], 1u);
        let route = place / args.tile_rows * words;
        if place % args.tile_rows == 0u {
            routes[route] = expert;
        }
        routes[route + 1u + place % args.tile_rows] = pair;
    }
}
