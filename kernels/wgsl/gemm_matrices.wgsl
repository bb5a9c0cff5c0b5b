// GEMM on matrix units, with factors in half precision and sums in single.
//
// A group brings STEP chunks of its inputs and of its decoded weights to `staged` at a time.
// Its products are cut into parts, and a sub-group keeps one part in registers.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"
# include "lib/numbers.wgsl"
# include "lib/weights.wgsl"
# include "lib/gemm.wgsl"
# set staged_rows = tile_rows + 16 * row_blocks
# set staged_fours = 8 * step
# include "lib/matrices.wgsl"
# set size = matrix_size
# set down = tile_rows // (parts // parts_across) // size
# set across = 16 * row_blocks // parts_across // size
# set weight_moves = (16 * row_blocks * step + group - 1) // group
# set input_moves = (4 * tile_rows * step + group - 1) // group

const STEP = {{ step }}u;
const OUTPUTS = 16u * ROW_BLOCKS;
const PARTS_ACROSS = {{ parts_across }}u;
const PART_TOKENS = {{ down }}u * SIZE;
const PART_OUTPUTS = {{ across }}u * SIZE;

@group(0) @binding(1) var<storage> input: array<vec4u>;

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
# for four in range(8)
    stage(TILE_ROWS + unit % OUTPUTS, 8u * (unit / OUTPUTS) + {{ four }}u, four{{ four }});
# endfor
}

// Finishes `results`, which has each part's tokens from `first_token`, and its row block `block`.
fn finish_results(expert: u32, first_block: u32, first_token: u32, block: u32, item: u32) {
    for (var pair = item; pair < PARTS * SIZE * PANEL_ROWS; pair += GROUP) {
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

fn multiply(tile: u32, expert: u32, first_block: u32, item: u32) {
    let chunks = args.shard.chunks;
    let part = own_part();
    let own_inputs = part / PARTS_ACROSS * PART_TOKENS;
    let own_weights = TILE_ROWS + part % PARTS_ACROSS * PART_OUTPUTS;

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
            stage(token{{ move }}, 2u * run, bitcast<vec4<f16>>(kept.xy));
            stage(token{{ move }}, 2u * run + 1u, bitcast<vec4<f16>>(kept.zw));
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
#   for n in range(across)
            let weights{{ n }} = coopLoad<Right>(&staged[staged_at(own_weights + {{ n }}u * SIZE, k)], STRIDE);
#   endfor
#   for m in range(down)
            let inputs{{ m }} = coopLoadT<Left>(&staged[staged_at(own_inputs + {{ m }}u * SIZE, k)], STRIDE);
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
        finish_results(expert, first_block, turn / {{ blocks }}u * SIZE, turn % {{ blocks }}u, item);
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
    multiply(tile, expert, args.first_row_block + group.y * ROW_BLOCKS, item);
}
