// What the two GEMM kernels share: their arguments, which rows and weights a group has, and the
// epilogue. Groups are tiles of TILE_ROWS inputs by runs of ROW_BLOCKS, from `first_row_block` of the
// matrix or of the tile's expert. Each kernel binds its own kind of `input`.

const TILE_ROWS = {{ tile_rows }}u;
const ROW_BLOCKS = {{ row_blocks }}u;

const EPILOGUE_ADD = 1u;
const EPILOGUE_GELU = 2u;
const EPILOGUE_GELU_TANH = 3u;
// A row block is a panel of a gate and one of its up projection.
const EPILOGUE_GATED = 4u;
// The matrix is an up projection, and the output holds the gate's products.
const EPILOGUE_UP = 5u;

const GLU_GELU = 1u;
const GLU_CLAMPED = 2u;

struct Epilogue {
    kind: u32,
    glu: u32,
    alpha: f32,
    limit: f32,
}

struct GemmArgument {
    // The outputs and the row blocks of one expert, or of the whole matrix.
    outputs: u32,
    row_blocks: u32,
    // Consecutive output rows that have the same input row.
    fan_out: u32,
    // Where the up projection's part of a gated bias begins.
    up_bias: u32,
    epilogue: Epilogue,
    output: Columns,
}

struct Arguments {
    first_group: GroupOffset,
    shard: Shard,
    gemm: GemmArgument,
    first_row_block: u32,
    input_rows: u32,
}

@group(0) @binding(0) var<storage> weights: array<vec4u>;
// If the GEMM is grouped: for each tile, its expert and then its rows. Unused places are NO_ROW.
@group(0) @binding(2) var<storage> routes: array<u32>;
@group(0) @binding(3) var<storage> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

fn is_grouped() -> bool {
    return is_given(arrayLength(&routes));
}

fn expert_of(tile: u32) -> u32 {
    if is_grouped() {
        return routes[tile * (1u + TILE_ROWS)];
    }
    return 0u;
}

// NO_ROW for a place that the tile does not fill. A tile that has an expert has its first row.
fn output_row(tile: u32, token: u32) -> u32 {
    if is_grouped() {
        return routes[tile * (1u + TILE_ROWS) + 1u + token];
    }
    let row = tile * TILE_ROWS + token;
    return select(NO_ROW, row, row < args.input_rows);
}

// A place that the tile does not fill repeats its first.
fn input_row(tile: u32, token: u32) -> u32 {
    var row = output_row(tile, token);
    if row == NO_ROW {
        row = output_row(tile, 0u);
    }
    return row / args.gemm.fan_out;
}

// A row block's number within the shard, or NO_ROW if the shard lacks it.
fn held_row_block(expert: u32, row_block: u32) -> u32 {
    // Below the shard's first, it wraps around.
    let held = expert * args.gemm.row_blocks + row_block - args.shard.first_row_block;
    let is_held = expert != NO_ROW && row_block < args.gemm.row_blocks && held < args.shard.row_blocks;
    return select(NO_ROW, held, is_held);
}

fn glu(gate: f32, up: f32) -> f32 {
    let epilogue = args.gemm.epilogue;
    if epilogue.glu == GLU_CLAMPED {
        let bounded = min(gate, epilogue.limit);
        return bounded * sigmoid(epilogue.alpha * bounded) * (clamp(up, -epilogue.limit, epilogue.limit) + 1.0);
    }
    if epilogue.glu == GLU_GELU {
        return gelu_tanh(gate) * up;
    }
    return silu(gate) * up;
}

// `sums` are the products of one output row with row `lane` of each panel of a row block.
fn finish(row: u32, expert: u32, row_block: u32, lane: u32, sums: vec2f) {
    let kind = args.gemm.epilogue.kind;
    let has_bias = is_given(arrayLength(&bias));
    let first_bias = expert * args.gemm.outputs;
    let first_output = offset_of(args.gemm.output, row);
    if kind == EPILOGUE_GATED {
        let col = row_block * PANEL_ROWS + lane;
        if col < args.gemm.outputs {
            var products = sums;
            if has_bias {
                products += vec2(bias[first_bias + col], bias[args.gemm.up_bias + first_bias + col]);
            }
            output[first_output + col] = glu(products.x, products.y);
        }
        return;
    }
    for (var panel = 0u; panel < 2u; panel++) {
        let col = (2u * row_block + panel) * PANEL_ROWS + lane;
        if col < args.gemm.outputs {
            var value = select(sums.x, sums.y, panel == 1u);
            if has_bias {
                value += bias[first_bias + col];
            }
            switch kind {
                case EPILOGUE_ADD { value += output[first_output + col]; }
                case EPILOGUE_GELU { value = gelu(value); }
                case EPILOGUE_GELU_TANH { value = gelu_tanh(value); }
                case EPILOGUE_UP { value = glu(output[first_output + col], value); }
                default {}
            }
            output[first_output + col] = value;
        }
    }
}
