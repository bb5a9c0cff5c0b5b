// Finds a token's experts and their routing weights. One group for each token. A pair is one token with
// one of its experts, numbered `token * top_k + rank`.
# include "lib/common.wgsl"

const MOST_EXPERTS = 1024u;
const MOST_TOP_K = 32u;

struct Arguments {
    first_group: GroupOffset,
    stride: u32,
    experts: u32,
    top_k: u32,
}

@group(0) @binding(0) var<storage> logits: array<vec4f>;
@group(0) @binding(1) var<storage> expert_scales: array<f32>;
// Each pair's expert and number, which is the route of a tile of one row.
@group(0) @binding(2) var<storage, read_write> pairs: array<vec2u>;
@group(0) @binding(3) var<storage, read_write> routing_weights: array<f32>;

var<workgroup> keys: array<vec4u, MOST_EXPERTS / 4u>;
var<workgroup> best_logits: array<f32, MOST_TOP_K>;
var<workgroup> best_experts: array<u32, MOST_TOP_K>;

fn run(group: vec3u, item: u32) {
    let start = group.x * args.stride / 4u;
    let quads = (args.experts + 3u) / 4u;
    let four = vec4(0u, 1u, 2u, 3u);
    for (var quad = item; quad < quads; quad += GROUP) {
        let values = logits[start + quad];
        let own = vec4(ordered(values.x), ordered(values.y), ordered(values.z), ordered(values.w));
        // What follows the last expert loses to all, so that even NaNs fill each rank once.
        keys[quad] = select(vec4u(), own, 4u * quad + four < vec4(args.experts));
    }
    workgroupBarrier();
    for (var expert = item; expert < args.experts; expert += GROUP) {
        let logit = logits[start + expert / 4u][expert % 4u];
        let key = vec4(ordered(logit));
        var ahead = vec4u();
        for (var quad = 0u; quad < quads; quad++) {
            let others = keys[quad];
            ahead += vec4u(select(others > key, others >= key, 4u * quad + four < vec4(expert)));
        }
        let rank = ahead.x + ahead.y + ahead.z + ahead.w;
        if rank < args.top_k {
            best_logits[rank] = logit;
            best_experts[rank] = expert;
        }
    }
    workgroupBarrier();
    if item >= args.top_k {
        return;
    }
    var sum = 0.0;
    for (var rank = 0u; rank < args.top_k; rank++) {
        sum += exp(best_logits[rank] - best_logits[0]);
    }
    var weight = exp(best_logits[item] - best_logits[0]) / sum;
    if is_given(arrayLength(&expert_scales)) {
        weight *= expert_scales[best_experts[item]];
    }
    let pair = group.x * args.top_k + item;
    pairs[pair] = vec2(best_experts[item], pair);
    routing_weights[pair] = weight;
}
