// What every kernel begins with. Each defines `Arguments`, which has `first_group` and then the numbers
// that it is passed, and `run`. Its buffers are bound in the order in which they are passed.
# if matrix_size is defined
enable f16;
enable wgpu_cooperative_matrix;
# endif

const GROUP = {{ group }}u;
// Columns that are decoded together. A buffer's rows are padded with zeros to whole chunks.
const CHUNK = 32u;
const NO_ROW = 0xffffffffu;

// A launch with more groups than the device allows is sent in parts.
struct GroupOffset {
    x: u32,
    y: u32,
    z: u32,
}

// Some columns of each row of a buffer.
struct Columns {
    stride: u32,
    start: u32,
}

var<immediate> args: Arguments;

# if sub_groups
// The driver chooses the width of sub-groups for each kernel, and which work-items are in each.
var<private> sub_group: u32;
var<private> sub_groups: u32;
var<private> place_in_sub_group: u32;
# endif

@compute @workgroup_size(GROUP)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) item: u32,
# if sub_groups
    @builtin(subgroup_id) own_sub_group: u32,
    @builtin(num_subgroups) sub_group_count: u32,
    @builtin(subgroup_invocation_id) place: u32,
# endif
) {
# if sub_groups
    sub_group = own_sub_group;
    sub_groups = sub_group_count;
    place_in_sub_group = place;
# endif
    run(group + vec3(args.first_group.x, args.first_group.y, args.first_group.z), item);
}

// A buffer that is left out is bound as four words, and every real one of floats is longer.
fn is_given(floats: u32) -> bool {
    return floats > 4u;
}

fn offset_of(columns: Columns, row: u32) -> u32 {
    return row * columns.stride + columns.start;
}

// Orders every float, NaNs too. Both zeros are equal, and nothing but a NaN becomes zero.
fn ordered(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

// WGSL lets a compiler assume that no float is NaN, so this looks at the bits.
fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}
