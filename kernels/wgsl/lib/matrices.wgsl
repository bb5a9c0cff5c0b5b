// Cooperative matrices, and the halves in workgroup memory that they are loaded from: `staged_rows` rows
// of `staged_fours` runs of four.

const SIZE = {{ matrix_size }}u;
// With its spare 16 bytes, a matrix's rows are spread over the memory's banks.
const PITCH = {{ staged_fours }}u + 2u;

alias Left = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, A>;
alias Right = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, B>;
alias Sums = coop_mat{{ matrix_size }}x{{ matrix_size }}<f32, C>;

// Metal loads a matrix only from an array of its own elements.
const ELEMENTS_PER_FOUR = {{ 1 if wide_stores else 4 }}u;
const STRIDE = PITCH * ELEMENTS_PER_FOUR;
var<workgroup> staged: array<{{ "vec4<f16>" if wide_stores else "f16" }}, {{ staged_rows }}u * STRIDE>;

// `col` is a multiple of four.
fn staged_at(row: u32, col: u32) -> u32 {
    return row * STRIDE + col / 4u * ELEMENTS_PER_FOUR;
}

fn stage(row: u32, four: u32, halves: vec4<f16>) {
# if wide_stores
    staged[row * STRIDE + four] = halves;
# else
#   for col in range(4)
    staged[row * STRIDE + 4u * four + {{ col }}u] = halves[{{ col }}];
#   endfor
# endif
}

// A group's products are cut into this many parts. The host sizes the group to have a sub-group for each
// however wide the driver makes them.
const PARTS = {{ parts }}u;

// Sub-groups that are left over repeat the last part, since all must take the same path.
fn own_part() -> u32 {
    return min(sub_group, PARTS - 1u);
}
