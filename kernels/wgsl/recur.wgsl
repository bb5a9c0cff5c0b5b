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

// A token's work is too short to hide a wait for memory, so ROWS are brought in together. Then GROUP /
// ROWS work-items share each row.
const ROWS = 8u;
const SHARES = GROUP / ROWS;
var<workgroup> queries: array<array<array<vec4f, RUNS>, 4>, ROWS>;
var<workgroup> keys: array<array<array<vec4f, RUNS>, 4>, ROWS>;
var<workgroup> values: array<array<f32, WIDTH>, ROWS>;
// Each work-item's share of the key's square, the query's square, and their product.
var<workgroup> partial_products: array<vec4f, GROUP>;
var<workgroup> factors: array<Factors, ROWS>;

// What all of a head's values have in common for one token.
struct Factors {
    kept: f32,
    beta: f32,
    key_unit: f32,
    query_unit: f32,
    key_dot_query: f32,
}

alias Run = array<vec4f, 4>;

fn mixed_value(place: u32) -> f32 {
    return mixed[place / 4u][place % 4u];
}

// Fills the arrays above from `count` rows of `mixed`.
fn bring_rows(first_row: u32, count: u32, head: u32, first_col: u32, item: u32) {
    let net = args.net;
    let row = item / SHARES;
    let share = item % SHARES;
    let start = (first_row + min(row, count - 1u)) * net.mixed_stride;
    let key_quads = 4u * RUNS * net.key_heads;
    let first_quad = start / 4u + 4u * RUNS * (head / net.key_run % net.key_heads);
    let first_value = start + 8u * key_quads;
    let gates = first_value + net.value_heads * net.value_dim + head;
    let dt = mixed_value(gates) + dt_bias[head];
    let b = mixed_value(gates + net.value_heads);
    let rate = decay[head];
    var products = vec4f();
# for turn in range((runs + 1) // 2)
    if share + {{ turn }}u * SHARES < 4u * RUNS {
        let quad = share + {{ turn }}u * SHARES;
        let query = mixed[first_quad + quad];
        let key = mixed[first_quad + key_quads + quad];
        queries[row][quad % 4u][quad / 4u] = query;
        keys[row][quad % 4u][quad / 4u] = key;
        products += vec4(dot(key, key), dot(query, query), dot(key, query), 0.0);
    }
# endfor
    for (var col = share; col < WIDTH; col += SHARES) {
        values[row][col] = mixed_value(first_value + head * net.value_dim + min(first_col + col, net.value_dim - 1u));
    }
    partial_products[item] = products;
    workgroupBarrier();
    if share == 0u {
        for (var other = 1u; other < SHARES; other++) {
            products += partial_products[item + other];
        }
        factors[row] = Factors(
            exp(rate * softplus(dt)),
            sigmoid(b),
            inverseSqrt(products.x + LENGTH_EPSILON),
            inverseSqrt((products.y + LENGTH_EPSILON) * f32(net.key_dim)),
            products.z,
        );
    }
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

    let rows = span.accepted + span.tokens;
    for (var row = 0u; row < rows; row++) {
        let held = row % ROWS;
        if held == 0u {
            workgroupBarrier();
            let first_row = span.first_row + span.accepted_before + row;
            bring_rows(first_row, rows - row, head, group.x * WIDTH, item);
        }
        let query = Run(queries[held][0][run], queries[held][1][run], queries[held][2][run], queries[held][3][run]);
        let key = Run(keys[held][0][run], keys[held][1][run], keys[held][2][run], keys[held][3][run]);
        partial_reads[row % 2u][item] = vec2(run_dot(state, key), run_dot(state, query));
        workgroupBarrier();
        var reads = vec2f();
# for other in range(runs)
        reads += partial_reads[row % 2u][{{ other }}u * WIDTH + lane];
# endfor
        let own = factors[held];
        let kept = own.kept;
        let correction = own.beta * (values[held][lane] - kept * reads.x * own.key_unit) * own.key_unit;
# for quad in range(4)
        state[{{ quad }}] = state[{{ quad }}] * kept + key[{{ quad }}] * correction;
# endfor
        if run == 0u && col < net.value_dim && row >= span.accepted {
            output[(span.first_row + row - span.accepted) * args.stride + head * net.value_dim + col] =
                (kept * reads.y + correction * own.key_dot_query) * own.query_unit;
        }
        if row + 1u + span.drafts == rows {
# for quad in range(4)
            states[stored + {{ quad }}u * GROUP] = state[{{ quad }}];
# endfor
        }
    }
}
