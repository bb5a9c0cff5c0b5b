// GEMM and GEMV by dot products: of packed bytes, or of floats.
//
// A work-item decodes one row of each panel of a row block into registers, and uses them for the whole
// tile. A group has LANES such pairs of rows, and K_SPLITS work-items share each pair's columns.
# include "lib/common.wgsl"
# include "lib/activations.wgsl"
# include "lib/numbers.wgsl"
# include "lib/weights.wgsl"
# include "lib/gemm.wgsl"
# set halves = 2 if group_shift == 4 else 1

const LANES = PANEL_ROWS * ROW_BLOCKS;
const K_SPLITS = GROUP / LANES;

// Each way to multiply has `Weights`, which are made once for the whole tile, and `add_products`.
# if input == "int8_chunks"

@group(0) @binding(1) var<storage> input: array<vec4u>;

// A weight is `code * scale - offset`, with a signed code, and a scale and offset for each half.
struct Weights {
    codes: array<u32, 8>,
    scales: vec2f,
    offsets: vec2f,
}

fn weights_of(packed: Packed, row: WeightRow) -> Weights {
#   set shift = 128 if bits == 8 or code in ["table", "codebook"] else 0
    var codes = byte_codes(packed, row);
#   for four in range(8) if shift
    codes[{{ four }}] ^= 128u * EACH_BYTE;
#   endfor
    let low = affine(packed, row, 0u);
    let high = affine(packed, row, 1u);
    let scales = vec2(low.x, high.x);
    return Weights(codes, scales, vec2(low.y, high.y) + scales * (ZERO - {{ shift }}.0));
}

fn add_products(before: vec2f, first: Weights, second: Weights, chunk: u32) -> vec2f {
    let bytes = array(input[3u * chunk], input[3u * chunk + 1u]);
    // The inputs' scale, the sum of each half, and that of both.
    let scaling = bitcast<vec4f>(input[3u * chunk + 2u]);
    var sums = before;
#   for panel in ["first", "second"]
    {
        var dots: vec2i;
#     for four in range(8)
        dots[{{ four // 4 % halves }}] += dot4I8Packed({{ panel }}.codes[{{ four }}], bytes[{{ four // 4 }}][{{ four % 4 }}]);
#     endfor
#     if halves == 2
        sums[{{ loop.index0 }}] += dot(vec2f(dots), {{ panel }}.scales) * scaling.x - dot({{ panel }}.offsets, scaling.yz);
#     else
        sums[{{ loop.index0 }}] += f32(dots.x) * ({{ panel }}.scales.x * scaling.x);
        sums[{{ loop.index0 }}] -= {{ panel }}.offsets.x * scaling.w;
#     endif
    }
#   endfor
    return sums;
}

# else

@group(0) @binding(1) var<storage> input: array<vec4f>;

struct Weights {
    fours: array<vec4f, 8>,
}

fn weights_of(packed: Packed, row: WeightRow) -> Weights {
    return Weights(decode(packed, row));
}

fn add_products(before: vec2f, first: Weights, second: Weights, chunk: u32) -> vec2f {
    var sums = before;
#   for four in range(8)
    {
        let values = input[8u * chunk + {{ four }}u];
#     for col in range(4)
        sums += vec2(first.fours[{{ four }}][{{ col }}], second.fours[{{ four }}][{{ col }}]) * values[{{ col }}];
#     endfor
    }
#   endfor
    return sums;
}

# endif

var<workgroup> partial: array<array<array<vec2f, LANES>, TILE_ROWS>, K_SPLITS>;

fn run(group: vec3u, item: u32) {
    start_decoding(item);
    let tile = group.x;
    let place = item % LANES;
    let lane = item % PANEL_ROWS;
    let k_split = item / LANES;
    let expert = expert_of(tile);
    let row_block = args.first_row_block + group.y * ROW_BLOCKS + place / PANEL_ROWS;
    let held = held_row_block(expert, row_block);
    let chunks = args.shard.chunks;
    if held != NO_ROW {
        let first_row = weight_row(held, lane);
        let second_row = weight_row(held, PANEL_ROWS + lane);
        // Memory is asked for each chunk during the work on the one before.
        var next_first = load_chunk(first_row, min(k_split, chunks - 1u));
        var next_second = load_chunk(second_row, min(k_split, chunks - 1u));
# for token in range(tile_rows)
        let start{{ token }} = input_row(tile, {{ token }}u) * chunks;
        var sums{{ token }}: vec2f;
# endfor
        for (var chunk = k_split; chunk < chunks; chunk += K_SPLITS) {
            let packed_first = next_first;
            let packed_second = next_second;
            if chunk + K_SPLITS < chunks {
                next_first = load_chunk(first_row, chunk + K_SPLITS);
                next_second = load_chunk(second_row, chunk + K_SPLITS);
            }
            let first = weights_of(packed_first, first_row);
            let second = weights_of(packed_second, second_row);
# for token in range(tile_rows)
            sums{{ token }} = add_products(sums{{ token }}, first, second, start{{ token }} + chunk);
# endfor
        }
# for token in range(tile_rows)
        partial[k_split][{{ token }}][place] = sums{{ token }};
# endfor
    }
    workgroupBarrier();
    for (var token = k_split; token < TILE_ROWS && held != NO_ROW; token += K_SPLITS) {
        let row = output_row(tile, token);
        if row != NO_ROW {
            var sums: vec2f;
            for (var other = 0u; other < K_SPLITS; other++) {
                sums += partial[other][token][place];
            }
            finish(row, expert, row_block, lane, sums);
        }
    }
}
