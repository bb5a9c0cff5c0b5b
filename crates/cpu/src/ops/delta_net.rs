//! The gated delta net.
//!
//! The rows of a head's state do not interact, so 32 of them lie across the lanes and stay in the
//! nearest cache through a run of tokens. The chunked form, which suits tensor cores, would only
//! add multiplications here.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ninfer_program::{DeltaNet, Span};

use super::Context;
use crate::matmul::{STRIP, Sums};
use crate::memory::{Scratch, Shared, prefetch_past};
use crate::simd::{LANES, Math, Simd, kernel};
use crate::table::{Output, Table, piece, stride};

/// Tokens that one strip of the state takes before the next strip's turn.
const RUN: usize = 32;

/// Floats in one value head's state: strips of rows, each with a [`Sums`] for every key element.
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

/// Convolves one head's channels over a span's `rows`, and scales a query or key to its length.
///
/// # Safety
/// No other thread may be using those rows and channels of `to`.
unsafe fn convolve<S: Simd>(
    s: S,
    op: &DeltaNet,
    head: usize,
    history: &mut [f32],
    qkv: Table<'_>,
    rows: Range<usize>,
    to: &Output<'_>,
) {
    let (channels, past) = (channels(op, head), op.taps() - 1);
    let width = channels.len();
    kernel!(s, {
        for (index, row) in rows.clone().enumerate() {
            // SAFETY: the caller has this part alone.
            let out = unsafe { to.part(row, channels.clone()) };
            prefetch_past(&qkv.row(rows.end.min(row + 4) - 1)[channels.clone()], 0);
            out.fill(0.0);
            for tap in 0..=past {
                let weights = &op.convolution[tap * op.channels()..][channels.clone()];
                let input = match (index + tap).checked_sub(past) {
                    Some(index) => &qkv.row(rows.start + index)[channels.clone()],
                    None => &history[(index + tap) * width..][..width],
                };
                for at in (0..width).step_by(LANES) {
                    let sum = s.fma(s.read(weights, at), s.read(input, at), s.read(out, at));
                    s.write(out, at, if tap == past { s.silu(sum) } else { sum });
                }
            }
            if head < 2 * op.key_heads {
                let query = if head < op.key_heads { width as f32 } else { 1.0 };
                let square = (s.dot(out, out) + DeltaNet::LENGTH_EPSILON) * query;
                s.scale(out, square.sqrt().recip());
            }
        }
        let fresh = rows.len().min(past);
        history.copy_within(fresh * width.., 0);
        let places = history[(past - fresh) * width..].chunks_exact_mut(width);
        for (place, row) in places.zip(rows.end - fresh..) {
            place.copy_from_slice(&qkv.row(row)[channels.clone()]);
        }
    });
}

/// What all strips of a head share for one token.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Gates {
    kept: f32,
    written: f32,
    /// The product of the query and the key.
    overlap: f32,
}

struct Recurrence<'a> {
    op: &'a DeltaNet,
    mixed: Table<'a>,
    z: Table<'a>,
    a: Table<'a>,
    b: Table<'a>,
    output: Output<'a>,
}

impl Recurrence<'_> {
    /// Takes one value head through at most [`RUN`] rows.
    ///
    /// # Safety
    /// No other thread may be using that head's columns in those rows of the output.
    unsafe fn advance<S: Simd>(&self, s: S, head: usize, state: &mut [f32], rows: Range<usize>) {
        let op = self.op;
        let [query, key, value] =
            [op.key_head(head), op.key_heads + op.key_head(head), 2 * op.key_heads + head]
                .map(|head| channels(op, head));
        let columns = head * op.value_dim..(head + 1) * op.value_dim;
        kernel!(s, {
            let mut gates = [Gates::zeroed(); RUN];
            for (gates, row) in gates.iter_mut().zip(rows.clone()) {
                let (step, mixed) = (self.a.row(row)[head] + op.dt_bias[head], self.mixed.row(row));
                let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
                prefetch_past(&mixed[value.clone()], 0);
                *gates = Gates {
                    kept: (op.decay[head] * softplus).exp(),
                    written: 1.0 / (1.0 + (-self.b.row(row)[head]).exp()),
                    overlap: s.dot(&mixed[query.clone()], &mixed[key.clone()]),
                };
            }
            let strips = bytemuck::cast_slice_mut::<_, Sums>(state).chunks_exact_mut(op.key_dim);
            for (at, strip) in (0..).step_by(STRIP).zip(strips) {
                for (gates, row) in gates.iter().zip(rows.clone()) {
                    let mixed = self.mixed.row(row);
                    let (query, key) = (&mixed[query.clone()], &mixed[key.clone()]);
                    let recalled = update(s, strip, query, key, &mixed[value.clone()][at..], gates);
                    // SAFETY: the caller has this part alone.
                    let out = unsafe { self.output.part(row, columns.clone()) };
                    s.write(out, at, recalled[0]);
                    s.write(out, at + LANES, recalled[1]);
                }
            }
            for row in rows {
                // SAFETY: the caller has this part alone.
                let out = unsafe { self.output.part(row, columns.clone()) };
                let z = &self.z.row(row)[columns.clone()];
                s.normalise(out, &op.norm);
                for at in (0..out.len()).step_by(LANES) {
                    s.write(out, at, s.mul(s.read(out, at), s.silu(s.read(z, at))));
                }
            }
        });
    }
}

/// One token's step on one strip. The query meets the old state in the same pass as the key, and
/// the update's share of the answer is added afterwards.
#[inline(always)]
fn update<S: Simd>(
    s: S,
    strip: &mut [Sums],
    query: &[f32],
    key: &[f32],
    value: &[f32],
    gates: &Gates,
) -> [S::F; 2] {
    let (mut by_key, mut by_query) = ([s.zero(); 2], [s.zero(); 2]);
    let next_strip = size_of_val(strip) as isize;
    for (state, (&query, &key)) in strip.iter().zip(query.iter().zip(key)) {
        for v in 0..2 {
            by_key[v] = s.fma(s.load(&state[v]), s.splat(key), by_key[v]);
            by_query[v] = s.fma(s.load(&state[v]), s.splat(query), by_query[v]);
        }
    }
    let (kept, mut correction) = (s.splat(gates.kept), [s.zero(); 2]);
    for v in 0..2 {
        let miss = s.sub(s.read(value, v * LANES), s.mul(kept, by_key[v]));
        correction[v] = s.mul(s.splat(gates.written), miss);
        by_query[v] = s.fma(correction[v], s.splat(gates.overlap), s.mul(kept, by_query[v]));
    }
    for (state, &key) in strip.iter_mut().zip(key) {
        prefetch_past(state, next_strip);
        for v in 0..2 {
            let decayed = s.mul(s.load(&state[v]), kept);
            s.store(&mut state[v], s.fma(correction[v], s.splat(key), decayed));
        }
    }
    by_query
}
