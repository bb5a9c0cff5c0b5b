//! Where a head's values lie in a slot and in a row of `qkv`.

use std::ops::Range;

use ninfer_program::{Capacity, DeltaNet};

use crate::matmul::PANEL_ROWS;
use crate::simd::LANES;

/// Floats in one value head's state: panels of rows, each with two vectors for every key element.
pub(super) fn head_floats(op: &DeltaNet) -> usize {
    op.value_dim.next_multiple_of(PANEL_ROWS) * op.key_dim
}

/// A slot holds every head's state, then the convolution's past inputs head by head, then the
/// journal's `qkv` head by head, and last its `a` and `b` head by head.
pub(super) fn slot_floats(op: &DeltaNet, capacity: &Capacity) -> usize {
    let states = op.value_heads * head_floats(op);
    let history = (op.taps() - 1) * op.channels();
    (states + history + capacity.drafts * op.journal_width()).next_multiple_of(LANES)
}

/// Where a value head's `a` and `b` stand in a mixed row, after all the convolved channels.
pub(super) fn gates(op: &DeltaNet, head: usize) -> Range<usize> {
    op.channels() + 2 * head..op.channels() + 2 * head + 2
}

/// The channels of one of the query, key and value heads, counted in that order.
pub(super) fn channels(op: &DeltaNet, head: usize) -> Range<usize> {
    match head.checked_sub(2 * op.key_heads) {
        None => head * op.key_dim..(head + 1) * op.key_dim,
        Some(value_head) => {
            let start = 2 * op.key_heads * op.key_dim + value_head * op.value_dim;
            start..start + op.value_dim
        }
    }
}
