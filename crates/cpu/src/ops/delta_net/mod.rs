//! The gated delta net: a convolution over every head's channels, then each value head's recurrence.

mod convolution;
mod recurrence;

use std::ops::Range;

use convolution::convolve;
use ninfer_program::{DeltaNet, Span};
use recurrence::{RUN, Recurrence};

use super::Context;
use crate::matmul::STRIP;
use crate::memory::{Scratch, Shared};
use crate::simd::{LANES, Simd};
use crate::table::{Output, Table, piece, stride};

/// Floats in one value head's state: strips of rows, each with two vectors for every key element.
fn head_floats(op: &DeltaNet) -> usize {
    op.value_dim.next_multiple_of(STRIP) * op.key_dim
}

/// A slot holds every head's state, then the convolution's past inputs head by head.
fn slot_floats(op: &DeltaNet) -> usize {
    (op.value_heads * head_floats(op) + (op.taps() - 1) * op.channels()).next_multiple_of(LANES)
}

pub(super) fn slot_bytes(op: &DeltaNet) -> usize {
    size_of::<f32>() * slot_floats(op)
}

pub(super) fn workspace_bytes(op: &DeltaNet, tokens: usize) -> usize {
    Scratch::bytes::<f32>(tokens * stride(op.channels()))
}

/// The channels of one of the query, key and value heads, counted in that order.
fn channels(op: &DeltaNet, head: usize) -> Range<usize> {
    match head.checked_sub(2 * op.key_heads) {
        None => head * op.key_dim..(head + 1) * op.key_dim,
        Some(value_head) => {
            let start = 2 * op.key_heads * op.key_dim + value_head * op.value_dim;
            start..start + op.value_dim
        }
    }
}

pub(crate) fn delta_net<S: Simd>(op: &DeltaNet, context: Context<'_, S>) {
    let Context { s, pool, step, inputs, output, width, cache, mut workspace, .. } = context;
    let slots = Shared::new(bytemuck::cast_slice_mut::<_, f32>(cache));
    let slot = |span: &Span<'_>| span.slot as usize * slot_floats(op);
    let mixed = workspace.take(step.tokens * stride(op.channels()));

    let (qkv, to) = (inputs.columns(op.qkv), Output::new(mixed, op.channels()));
    let (heads, past) = (2 * op.key_heads + op.value_heads, op.taps() - 1);
    pool.run(step.spans.len() * heads, &|task, _| {
        let ((first, span), head) = (step.spans[task / heads], task % heads);
        let (start, channels) = (slot(span) + op.value_heads * head_floats(op), channels(op, head));
        // SAFETY: spans differ in slot and rows, and each head of a span belongs to one task.
        unsafe {
            let history = slots.part(start + past * channels.start..start + past * channels.end);
            if span.start == 0 {
                history.fill(0.0);
            }
            convolve(s, op, head, history, qkv, first..first + span.tokens.len(), &to);
        }
    });

    let recurrence = Recurrence {
        op,
        mixed: Table::new(mixed, step.tokens, op.channels()),
        z: inputs.columns(op.z),
        a: inputs.columns(op.a),
        b: inputs.columns(op.b),
        output: Output::new(output, width),
    };
    pool.run(step.spans.len() * op.value_heads, &|task, _| {
        let ((first, span), head) = (step.spans[task / op.value_heads], task % op.value_heads);
        let start = slot(span) + head * head_floats(op);
        // SAFETY: as above.
        unsafe {
            let state = slots.part(start..start + head_floats(op));
            if span.start == 0 {
                state.fill(0.0);
            }
            for run in 0..span.tokens.len().div_ceil(RUN) {
                let tokens = piece(run, RUN, span.tokens.len());
                recurrence.advance(s, head, state, first + tokens.start..first + tokens.end);
            }
        }
    });
}
