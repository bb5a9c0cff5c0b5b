// GEMM on matrix units, with factors in half precision and sums in single.
//
// A group brings STEP chunks of its inputs and of its decoded weights to workgroup memory at a time.
// Its products are cut into parts, and a sub-group keeps one part in registers. If the driver makes
// fewer sub-groups than there are parts, the group goes over the columns again for the rest.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"
# include "lib/numbers.wgsl"
# include "lib/weights.wgsl"
# include "lib/gemm.wgsl"
# set size = matrix_size
# set down = tile_rows // parts_down // size
# set across = 16 * row_blocks // parts_across // size
# set weight_moves = (16 * row_blocks * step + group - 1) // group
# set input_moves = (4 * tile_rows * step + group - 1) // group

const SIZE = {{ size }}u;
const STEP = {{ step }}u;
const OUTPUTS = 16u * ROW_BLOCKS;
const PARTS_ACROSS = {{ parts_across }}u;
const PARTS = {{ parts_down }}u * PARTS_ACROSS;
const PART_TOKENS = {{ down }}u * SIZE;
const PART_OUTPUTS = {{ across }}u * SIZE;
// In runs of 8 halves. Being odd, it spreads a matrix's rows over the memory's banks.
const PITCH = 4u * STEP + 1u;

alias Inputs = coop_mat{{ size }}x{{ size }}<f16, A>;
alias Weights = coop_mat{{ size }}x{{ size }}<f16, B>;
alias Sums = coop_mat{{ size }}x{{ size }}<f32, C>;

@group(0) @binding(1) var<storage> input: array<vec4u>;

// The inputs, and then the weights. Metal loads a matrix only from an array of its own elements.
# if wide_stores
const ELEMENTS_PER_RUN = 2u;
var<workgroup> staged: array<vec4<f16>, (TILE_ROWS + OUTPUTS) * PITCH * ELEMENTS_PER_RUN>;
# else
const ELEMENTS_PER_RUN = 8u;
var<workgroup> staged: array<f16, (TILE_ROWS + OUTPUTS) * PITCH * ELEMENTS_PER_RUN>;
# endif

fn stage(row: u32, run: u32, low: vec4<f16>, high: vec4<f16>) {
    let start = (row * PITCH + run) * ELEMENTS_PER_RUN;
# if wide_stores
    staged[start] = low;
    staged[start + 1u] = high;
# else
#   for col in range(8)
    staged[start + {{ col }}u] = {{ "low" if col < 4 else "high" }}[{{ col % 4 }}];
#   endfor
# endif
}

// For each part, SIZE tokens' products with one row block.
var<workgroup> results: array<f32, PARTS * SIZE * 16u>;
var<workgroup> output_rows: array<u32, TILE_ROWS>;
var<workgroup> input_scales: array<f32, TILE_ROWS>;

fn input_start(tile: u32, token: u32) -> u32 {
    return input_row(tile, token) * 4u * (args.shard.chunks + 1u);
}

// Like the inputs, each four weights are in the order 0, 2, 1, 3, which is the cheapest for bytes.
fn stage_weights(unit: u32, packed: Packed, row: WeightRow) {
# if has_byte_codes
    let codes = byte_codes(packed, row);
#   for four in range(8)
#     if four % 4 == 0
    let affine{{ four // 4 }} = vec2<f16>(affine(packed, row, {{ four // 4 }}u));
#     endif
    // Under the exponent of 1024, a byte reads as 1024 plus itself.
    let fields{{ four }} = (vec2(codes[{{ four }}], codes[{{ four }}] >> 8u) & vec2(0x00ff00ffu)) | vec2(0x64006400u);
    let levels{{ four }} = bitcast<vec4<f16>>(fields{{ four }}) - f16(1024.0 + ZERO);
    let four{{ four }} = levels{{ four }} * affine{{ four // 4 }}.x - affine{{ four // 4 }}.y;
#   endfor
# else
    let fours = decode(packed, row);
#   for four in range(8)
    let four{{ four }} = vec4<f16>(fours[{{ four }}].xzyw);
#   endfor
# endif
# for run in range(4)
    stage(TILE_ROWS + unit % OUTPUTS, 4u * (unit / OUTPUTS) + {{ run }}u, four{{ 2 * run }}, four{{ 2 * run + 1 }});
# endfor
}

// Finishes `results`, which has each part's tokens from `first_token`, and its row block `block`.
fn finish_results(expert: u32, first_block: u32, first_part: u32, first_token: u32, block: u32, item: u32) {
    let end = min(PARTS, first_part + sub_groups) * SIZE * PANEL_ROWS;
    for (var pair = first_part * SIZE * PANEL_ROWS + item; pair < end; pair += GROUP) {
        let lane = pair % PANEL_ROWS;
        let line = pair / PANEL_ROWS;
        let part = line / SIZE;
        let token = part / PARTS_ACROSS * PART_TOKENS + first_token + line % SIZE;
        let row_block = first_block + part % PARTS_ACROSS * (PART_OUTPUTS / 16u) + block;
        let row = output_rows[token];
        if row != NO_ROW && held_row_block(expert, row_block) != NO_ROW {
            let sums = vec2(results[16u * line + lane], results[16u * line + PANEL_ROWS + lane]);
            finish(row, expert, row_block, lane, sums * input_scales[token]);
        }
    }
}

// Computes as many parts as there are sub-groups, from `first_part` on.
fn multiply(tile: u32, expert: u32, first_block: u32, first_part: u32, item: u32) {
    let chunks = args.shard.chunks;
    // Sub-groups that are left over repeat the last part, since all must take the same path.
    let part = min(first_part + sub_group, PARTS - 1u);
    let stride = PITCH * ELEMENTS_PER_RUN;
    let own_inputs = part / PARTS_ACROSS * PART_TOKENS * stride;
    let own_weights = (TILE_ROWS + part % PARTS_ACROSS * PART_OUTPUTS) * stride;

    // A unit is one chunk of one row of weights, or 8 halves of one input. Each is read a step ahead.
# for move in range(weight_moves)
    let weight_unit{{ move }} = item + {{ move }}u * GROUP;
    let has_weights{{ move }} = weight_unit{{ move }} < OUTPUTS * STEP;
    let held{{ move }} = held_row_block(expert, first_block + weight_unit{{ move }} % OUTPUTS / 16u);
    let row{{ move }} = weight_row(select(held{{ move }}, 0u, held{{ move }} == NO_ROW), weight_unit{{ move }} % 16u);
    var packed{{ move }} = load_chunk(row{{ move }}, min(weight_unit{{ move }} / OUTPUTS, chunks - 1u));
# endfor
    let run = item % (4u * STEP);
# for move in range(input_moves)
    let token{{ move }} = (item + {{ move }}u * GROUP) / (4u * STEP);
    let source{{ move }} = input_start(tile, min(token{{ move }}, TILE_ROWS - 1u));
    var halves{{ move }} = input[source{{ move }} + min(run, 4u * chunks)];
# endfor
# for m in range(down)
#   for n in range(across)
    var sums{{ m }}_{{ n }} = Sums();
#   endfor
# endfor

    for (var chunk = 0u; chunk < chunks; chunk += STEP) {
        workgroupBarrier();
        let next = chunk + STEP;
# for move in range(input_moves)
        if token{{ move }} < TILE_ROWS {
            // Zeros cancel whatever weights stand in for columns past the last.
            let kept = select(vec4u(), halves{{ move }}, 4u * chunk + run < 4u * chunks);
            stage(token{{ move }}, run, bitcast<vec4<f16>>(kept.xy), bitcast<vec4<f16>>(kept.zw));
            halves{{ move }} = input[source{{ move }} + min(4u * next + run, 4u * chunks)];
        }
# endfor
# for move in range(weight_moves)
        if has_weights{{ move }} {
            stage_weights(weight_unit{{ move }}, packed{{ move }}, row{{ move }});
            packed{{ move }} = load_chunk(row{{ move }}, min(next + weight_unit{{ move }} / OUTPUTS, chunks - 1u));
        }
# endfor
        workgroupBarrier();
        for (var k = 0u; k < CHUNK * STEP; k += SIZE) {
            let col = k / 8u * ELEMENTS_PER_RUN;
#   for n in range(across)
            let weights{{ n }} = coopLoad<Weights>(&staged[own_weights + {{ n }}u * SIZE * stride + col], stride);
#   endfor
#   for m in range(down)
            let inputs{{ m }} = coopLoadT<Inputs>(&staged[own_inputs + {{ m }}u * SIZE * stride + col], stride);
#     for n in range(across)
            sums{{ m }}_{{ n }} = coopMultiplyAdd(inputs{{ m }}, weights{{ n }}, sums{{ m }}_{{ n }});
#     endfor
#   endfor
        }
    }

    // A loop, so that the epilogue's code is there only once.
# set blocks = across * size // 16
    for (var turn = 0u; turn < {{ down * blocks }}u; turn++) {
        workgroupBarrier();
        switch turn {
# for m in range(down)
#   for block in range(blocks)
            case {{ m * blocks + block }}u {
#     for side in range(16 // size)
                coopStoreT(sums{{ m }}_{{ block * 16 // size + side }}, &results[part * SIZE * 16u + {{ side }}u * SIZE], 16u);
#     endfor
            }
#   endfor
# endfor
            default {}
        }
        workgroupBarrier();
        finish_results(expert, first_block, first_part, turn / {{ blocks }}u * SIZE, turn % {{ blocks }}u, item);
    }
}

fn run(group: vec3u, item: u32) {
    let tile = group.x;
    let expert = expert_of(tile);
    if expert == NO_ROW {
        return;
    }
    start_decoding(item);
    for (var token = item; token < TILE_ROWS; token += GROUP) {
        output_rows[token] = output_row(tile, token);
        input_scales[token] = bitcast<f32>(input[input_start(tile, token) + 4u * args.shard.chunks].x);
    }
    for (var first_part = 0u; first_part < PARTS; first_part += sub_groups) {
        multiply(tile, expert, args.first_row_block + group.y * ROW_BLOCKS, first_part, item);
    }
}
