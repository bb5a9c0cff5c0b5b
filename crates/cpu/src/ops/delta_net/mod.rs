//! The gated delta net: a convolution over every head's channels, then each value head's recurrence.
//!
//! The convolution's outputs are the *mixed* rows (`mixed_qkv` in transformers). A span's accepted
//! journal entries come first among them, as tokens that have no output. Its drafts work on a copy of
//! the state.

mod convolution;
mod layout;
mod recurrence;

use std::ops::Range;

use convolution::{ConvInputs, convolve};
use layout::{channels, gates, head_floats, slot_floats};
use ninfer_program::{Capacity, DeltaNet, Span};
use recurrence::Recurrence;

use super::OpContext;
use crate::activations::{InputRows, OutputRows, stride};
use crate::memory::{Scratch, SharedSlice};
use crate::simd::Simd;

pub(super) fn slot_bytes(op: &DeltaNet, capacity: &Capacity) -> usize {
    size_of::<f32>() * slot_floats(op, capacity)
}

pub(super) fn workspace_bytes(op: &DeltaNet, capacity: &Capacity) -> usize {
    let rows = capacity.tokens + capacity.spans * capacity.drafts;
    Scratch::bytes::<f32>(rows * stride(op.journal_width()))
}

/// A span, and where its rows and its slot are.
#[derive(Clone, Copy)]
struct SpanPlace<'a> {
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

pub(crate) fn delta_net<S: Simd>(op: &DeltaNet, capacity: &Capacity, context: OpContext<'_, S>) {
    let OpContext { s, pool, step, inputs, output, width, cache, mut workspace, .. } = context;
    let slots = SharedSlice::new(bytemuck::cast_slice_mut::<_, f32>(cache));
    let mut places = Vec::with_capacity(step.spans.len());
    let mut rows = 0;
    for &(first, span) in &step.spans {
        let slot = span.slot as usize * slot_floats(op, capacity);
        let settled = span.tokens.len() - span.drafts;
        places.push(SpanPlace { span, first, mixed: rows, slot, settled });
        rows += span.accepted + span.tokens.len();
    }
    let mixed = workspace.take(rows * stride(op.journal_width()));

    let mixer = Mixer {
        op,
        drafts: capacity.drafts,
        slots: &slots,
        qkv: inputs.columns(op.qkv),
        gates: [op.a, op.b].map(|part| inputs.columns(part)),
        mixed: OutputRows::new(mixed, op.journal_width()),
    };
    let heads = 2 * op.key_heads + op.value_heads;
    pool.run(places.len() * heads, &|task, _| {
        // SAFETY: spans differ in slot and rows, and each head of a span belongs to one task.
        unsafe { mixer.mix(s, places[task / heads], task % heads) };
    });

    let recurrence = Recurrence {
        op,
        mixed: InputRows::new(mixed, rows, op.journal_width()),
        z: inputs.columns(op.z),
        output: OutputRows::new(output, width),
    };
    pool.run(places.len() * op.value_heads, &|task, mut scratch| {
        let SpanPlace { span, first, mixed, slot, settled } = places[task / op.value_heads];
        let head = task % op.value_heads;
        let start = slot + head * head_floats(op);
        // The mixed row of the span's first token.
        let own = mixed + span.accepted;
        // SAFETY: spans differ in slot and rows, and each value head of a span belongs to one task.
        unsafe {
            let state = slots.part(start..start + head_floats(op));
            if span.start == 0 {
                state.fill(0.0);
            }
            recurrence.advance(s, head, state, mixed..own, None);
            recurrence.advance(s, head, state, own..own + settled, Some(first));
            if span.drafts > 0 {
                let copy = scratch.take(state.len());
                let drafts = own + settled..own + span.tokens.len();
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
    slots: &'a SharedSlice<'a, f32>,
    qkv: InputRows<'a>,
    gates: [InputRows<'a>; 2],
    mixed: OutputRows<'a>,
}

impl Mixer<'_> {
    /// # Safety
    /// No other thread may be mixing the same head of the same span.
    unsafe fn mix<S: Simd>(&self, s: S, place: SpanPlace<'_>, head: usize) {
        let op = self.op;
        let SpanPlace { span, first, mixed, slot, settled } = place;
        let channels = channels(op, head);
        let past = op.taps() - 1;
        let width = channels.len();
        let own = mixed + span.accepted;
        let histories = slot + op.value_heads * head_floats(op);
        let journals = histories + past * op.channels();
        // SAFETY: the caller has this head's part of the slot and of the mixed rows alone.
        unsafe {
            let part = |start: usize, tokens: usize, columns: &Range<usize>| {
                self.slots.part(start + tokens * columns.start..start + tokens * columns.end)
            };
            let history = part(histories, past, &channels);
            let journal = part(journals, self.drafts, &channels);
            if span.start == 0 {
                history.fill(0.0);
            }
            if span.accepted > 0 {
                let accepted =
                    ConvInputs { values: journal, stride: width, width, tokens: span.accepted };
                convolve(s, op, head, history, &accepted, &self.mixed, mixed);
                accepted.remember(span.accepted, history);
            }
            let (values, stride) = self.qkv.tail(first, channels.start);
            let inputs = ConvInputs { values, stride, width, tokens: span.tokens.len() };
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
