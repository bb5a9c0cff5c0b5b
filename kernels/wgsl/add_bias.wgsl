// Applies logit bias. One work-item for each entry.
# include "lib/common.wgsl"

struct LogitBias {
    place: u32,
    amount: f32,
}

struct Arguments {
    first_group: GroupOffset,
    count: u32,
}

@group(0) @binding(0) var<storage> entries: array<LogitBias>;
@group(0) @binding(1) var<storage, read_write> logits: array<f32>;

fn run(group: vec3u, item: u32) {
    let index = group.x * GROUP + item;
    if index < args.count {
        logits[entries[index].place] += entries[index].amount;
    }
}
