//! The gated delta net: a convolution over every head's channels, then each value head's recurrence.
//!
//! A span's accepted journal entries come first, as tokens that have no output. Its drafts work on a
//! copy of the state.

mod convolution;
mod recurrence;

use std::ops::Range;

use convolution::{Inputs, convolve};
use ninfer_program::{Capacity, DeltaNet, Span};
use recurrence::Recurrence;

use super::Context;
use crate::matmul::STRIP;
use crate::memory::{Scratch, Shared};
use crate::simd::{LANES, Simd};
use crate::table::{Output, Table, stride};

/// Floats in one value head's state: strips of rows, each with two vectors for every key element.
fn head_floats(op: &DeltaNet) -> usize {
    op.value_dim.next_multiple_of(STRIP) * op.key_dim
}

/// A slot holds every head's state, then the convolution's past inputs head by head, then the
/// journal's `qkv` head by head, and last its `a` and `b` head by head.
fn slot_floats(op: &DeltaNet, capacity: &Capacity) -> usize {
    let (states, past) = (op.value_heads * head_floats(op), (op.taps() - 1) * op.channels());
    (states + past + capacity.drafts * op.journal_width()).next_multiple_of(LANES)
}

pub(super) fn slot_bytes(op: &DeltaNet, capacity: &Capacity) -> usize {
    size_of::<f32>() * slot_floats(op, capacity)
}

pub(super) fn workspace_bytes(op: &DeltaNet, capacity: &Capacity) -> usize {
    let rows = capacity.tokens + capacity.spans * capacity.drafts;
    Scratch::bytes::<f32>(rows * stride(op.journal_width()))
}

/// Where a value head's `a` and `b` stand in a mixed row, after all the convolved channels.
fn gates(op: &DeltaNet, head: usize) -> Range<usize> {
    op.channels() + 2 * head..op.channels() + 2 * head + 2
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

/// A span and its places.
#[derive(Clone, Copy)]
struct Place<'a> {
    span: &'a Span<'a>,
    /// The row of its first token.
    first: usize,
    /// Its first mixed row. The accepted entries' come before its tokens'.
    mixed: usize,
    /// Where its slot starts.
    slot: usize,
    /// Its tokens that are not drafts.
    settled: usize,
}

pub(crate) fn delta_net<S: Simd>(op: &DeltaNet, capacity: &Capacity, context: Context<'_, S>) {
    let Context { s, pool, step, inputs, output, width, cache, mut workspace, .. } = context;
    let slots = Shared::new(bytemuck::cast_slice_mut::<_, f32>(cache));
    let (mut places, mut rows) = (Vec::with_capacity(step.spans.len()), 0);
    for &(first, span) in &step.spans {
        let (slot, settled) =
            (span.slot as usize * slot_floats(op, capacity), span.tokens.len() - span.drafts);
        places.push(Place { span, first, mixed: rows, slot, settled });
        rows += span.accepted + span.tokens.len();
    }
    let mixed = workspace.take(rows * stride(op.journal_width()));

    let mixer = Mixer {
        op,
        drafts: capacity.drafts,
        slots: &slots,
        qkv: inputs.columns(op.qkv),
        gates: [op.a, op.b].map(|part| inputs.columns(part)),
        mixed: Output::new(mixed, op.journal_width()),
    };
    let heads = 2 * op.key_heads + op.value_heads;
    pool.run(places.len() * heads, &|task, _| {
        // SAFETY: spans differ in slot and rows, and each head of a span belongs to one task.
        unsafe { mixer.mix(s, places[task / heads], task % heads) };
    });

    let recurrence = Recurrence {
        op,
        mixed: Table::new(mixed, rows, op.journal_width()),
        z: inputs.columns(op.z),
        output: Output::new(output, width),
    };
    pool.run(places.len() * op.value_heads, &|task, mut scratch| {
        let Place { span, first, mixed, slot, settled } = places[task / op.value_heads];
        let head = task % op.value_heads;
        let (start, own) = (slot + head * head_floats(op), mixed + span.accepted);
        // SAFETY: as above.
        unsafe {
            let state = slots.part(start..start + head_floats(op));
            if span.start == 0 {
                state.fill(0.0);
            }
            recurrence.advance(s, head, state, mixed..own, None);
            recurrence.advance(s, head, state, own..own + settled, Some(first));
            if span.drafts > 0 {
                let (copy, drafts) =
                    (scratch.take(state.len()), own + settled..own + span.tokens.len());
                copy.copy_from_slice(state);
                recurrence.advance(s, head, copy, drafts, Some(first + settled));
            }
        }
    });
}

/// Makes the recurrence's inputs, and keeps each slot's past inputs and journal.
struct Mixer<'a> {
    op: &'a DeltaNet,
    /// The entries that a journal has room for.
    drafts: usize,
    slots: &'a Shared<'a, f32>,
    qkv: Table<'a>,
    gates: [Table<'a>; 2],
    mixed: Output<'a>,
}

impl Mixer<'_> {
    /// # Safety
    /// No other thread may be mixing the same head of the same span.
    unsafe fn mix<S: Simd>(&self, s: S, place: Place<'_>, head: usize) {
        let (op, Place { span, first, mixed, slot, settled }) = (self.op, place);
        let (channels, past) = (channels(op, head), op.taps() - 1);
        let (width, own) = (channels.len(), mixed + span.accepted);
        let histories = slot + op.value_heads * head_floats(op);
        let journals = histories + past * op.channels();
        // SAFETY: the caller has this head's part of the slot and of the mixed rows alone.
        unsafe {
            let part = |start: usize, tokens: usize, columns: &Range<usize>| {
                self.slots.part(start + tokens * columns.start..start + tokens * columns.end)
            };
            let (history, journal) =
                (part(histories, past, &channels), part(journals, self.drafts, &channels));
            if span.start == 0 {
                history.fill(0.0);
            }
            if span.accepted > 0 {
                let accepted =
                    Inputs { values: journal, stride: width, width, tokens: span.accepted };
                convolve(s, op, head, history, &accepted, &self.mixed, mixed);
                accepted.remember(span.accepted, history);
            }
            let (values, stride) = self.qkv.tail(first, channels.start);
            let inputs = Inputs { values, stride, width, tokens: span.tokens.len() };
            convolve(s, op, head, history, &inputs, &self.mixed, own);
            inputs.remember(settled, history);
            for (entry, token) in journal.chunks_exact_mut(width).zip(settled..inputs.tokens) {
                entry.copy_from_slice(inputs.token(token));
            }

            let Some(head) = head.checked_sub(2 * op.key_heads) else { return };
            let journal = part(journals, self.drafts, &gates(op, head)).as_chunks_mut::<2>().0;
            for (row, entry) in (mixed..own).zip(&*journal) {
                self.mixed.part(row, gates(op, head)).copy_from_slice(entry);
            }
            for token in 0..inputs.tokens {
                let pair = self.gates.map(|gate| gate.row(first + token)[head]);
                self.mixed.part(own + token, gates(op, head)).copy_from_slice(&pair);
                if let Some(entry) = token.checked_sub(settled) {
                    journal[entry] = pair;
                }
            }
        }
    }
}
