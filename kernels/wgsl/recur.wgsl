// The delta net's recurrence, with its state in registers. Groups: runs of a head's values, by value
// heads, by spans. A work-item keeps 16 entries of one value's row of the state. The output is found
// from the state before its update, so one exchange of sums serves a token.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"
# include "lib/step.wgsl"
# include "lib/delta_net.wgsl"

const RUNS = {{ runs }}u;
// The values of a group.
const WIDTH = GROUP / RUNS;
const LENGTH_EPSILON = 1e-6;

struct Arguments {
    first_group: GroupOffset,
    tokens: u32,
    net: DeltaNetArgument,
    stride: u32,
}

@group(0) @binding(0) var<storage> table: array<u32>;
@group(0) @binding(1) var<storage> mixed: array<vec4f>;
@group(0) @binding(2) var<storage> decay: array<f32>;
@group(0) @binding(3) var<storage> dt_bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> states: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

// Tokens use the two halves in turn, which saves a barrier.
var<workgroup> partial_reads: array<array<vec2f, GROUP>, 2>;
var<workgroup> partial_products: array<array<vec4f, RUNS>, 2>;

alias Run = array<vec4f, 4>;

// What a work-item needs of one convolved row.
struct Inputs {
    query: Run,
    key: Run,
    value: f32,
    a: f32,
    b: f32,
}

fn mixed_value(place: u32) -> f32 {
    return mixed[place / 4u][place % 4u];
}

fn mixed_run(place: u32) -> Run {
    return Run(mixed[place / 4u], mixed[place / 4u + 1u], mixed[place / 4u + 2u], mixed[place / 4u + 3u]);
}

fn inputs_of(row: u32, head: u32, run: u32, col: u32) -> Inputs {
    let net = args.net;
    let start = row * net.mixed_stride;
    let key_width = 16u * RUNS * net.key_heads;
    let query = start + 16u * (head / net.key_run % net.key_heads * RUNS + run);
    let values = start + 2u * key_width;
    let a = values + net.value_heads * net.value_dim + head;
    return Inputs(
        mixed_run(query),
        mixed_run(query + key_width),
        mixed_value(values + head * net.value_dim + min(col, net.value_dim - 1u)),
        mixed_value(a),
        mixed_value(a + net.value_heads),
    );
}

fn run_dot(a: Run, b: Run) -> f32 {
    let sums = a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
    return (sums.x + sums.y) + (sums.z + sums.w);
}

fn run(group: vec3u, item: u32) {
    let net = args.net;
    let head = group.y;
    let run = item / WIDTH;
    let lane = item % WIDTH;
    let col = group.x * WIDTH + lane;
    let span = span_at(args.tokens, group.z);
    let head_groups = (net.value_dim + WIDTH - 1u) / WIDTH;
    let stored = ((span.slot * net.value_heads + head) * head_groups + group.x) * 4u * GROUP + item;
    var state: Run;
    if span.start > 0u {
        state = Run(states[stored], states[stored + GROUP], states[stored + 2u * GROUP], states[stored + 3u * GROUP]);
    }
    let own_decay = decay[head];
    let own_bias = dt_bias[head];

    let first_row = span.first_row + span.accepted_before;
    let rows = span.accepted + span.tokens;
    // Each row is read during the work on the one before.
    var next = inputs_of(first_row, head, run, col);
    for (var row = 0u; row < rows; row++) {
        let inputs = next;
        next = inputs_of(first_row + min(row + 1u, rows - 1u), head, run, col);
        let query = inputs.query;
        let key = inputs.key;
        let kept = exp(own_decay * softplus(inputs.a + own_bias));
        partial_reads[row % 2u][item] = vec2(run_dot(state, key), run_dot(state, query));
        if lane == 0u {
            partial_products[row % 2u][run] = vec4(run_dot(key, key), run_dot(query, query), run_dot(key, query), 0.0);
        }
        workgroupBarrier();
        var reads = vec2f();
        var products = vec4f();
# for other in range(runs)
        reads += partial_reads[row % 2u][{{ other }}u * WIDTH + lane];
        products += partial_products[row % 2u][{{ other }}];
# endfor
        let key_unit = inverseSqrt(products.x + LENGTH_EPSILON);
        let query_unit = inverseSqrt((products.y + LENGTH_EPSILON) * f32(net.key_dim));
        let correction = sigmoid(inputs.b) * (inputs.value - kept * reads.x * key_unit) * key_unit;
# for quad in range(4)
        state[{{ quad }}] = state[{{ quad }}] * kept + key[{{ quad }}] * correction;
# endfor
        if run == 0u && col < net.value_dim && row >= span.accepted {
            output[(span.first_row + row - span.accepted) * args.stride + head * net.value_dim + col] =
                (kept * reads.y + correction * products.z) * query_unit;
        }
        if row + 1u + span.drafts == rows {
# for quad in range(4)
            states[stored + {{ quad }}u * GROUP] = state[{{ quad }}];
# endfor
        }
    }
}
