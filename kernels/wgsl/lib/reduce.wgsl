// Sums and maxima over a group. Every work-item must make the call.

# for name, type, whole, join in [("sum", "f32", "subgroupAdd", "add"), ("max", "u32", "subgroupMax", "max")]
var<workgroup> {{ name }}_parts: array<{{ type }}, GROUP>;

fn group_{{ name }}(own: {{ type }}, item: u32) -> {{ type }} {
# if sub_groups
    let part = {{ whole }}(own);
    if place_in_sub_group == 0u {
        {{ name }}_parts[sub_group] = part;
    }
    let parts = sub_groups;
# else
    let parts = 16u;
    {{ name }}_parts[item] = own;
    workgroupBarrier();
    if item < parts {
        var part = own;
        for (var other = item + parts; other < GROUP; other += parts) {
            part = {{ join }}(part, {{ name }}_parts[other]);
        }
        {{ name }}_parts[item] = part;
    }
# endif
    workgroupBarrier();
    var total = {{ name }}_parts[0];
    for (var other = 1u; other < parts; other++) {
        total = {{ join }}(total, {{ name }}_parts[other]);
    }
    // The next call writes the parts again.
    workgroupBarrier();
    return total;
}

# endfor
fn add(a: f32, b: f32) -> f32 {
    return a + b;
}

// What an RMS norm multiplies by, from each work-item's share of the squares.
fn rms_factor(squares: f32, width: u32, epsilon: f32, item: u32) -> f32 {
    return inverseSqrt(group_sum(squares, item) / f32(width) + epsilon);
}
