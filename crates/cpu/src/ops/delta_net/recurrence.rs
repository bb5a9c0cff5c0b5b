//! The gated delta rule.
//!
//! The rows of a head's state do not interact, so a panel of 32 lies across the lanes and stays in
//! the L1 cache through a run of tokens. This is the chunked form of the rule, with chunks of up to
//! four tokens. A chunk takes two passes over the state: the first multiplies it by all of the keys
//! and queries, and the second adds all of the updates. In between, dot products of the keys and
//! queries supply what each token would have seen of the earlier tokens' updates.

use std::ops::Range;

use ninfer_program::DeltaNet;

use super::layout::{channels, gates};
use crate::activations::{InputRows, OutputRows};
use crate::matmul::{PANEL_ROWS, PanelSums};
use crate::memory::prefetch_past;
use crate::simd::{LANES, Math, Simd, kernel};

/// Tokens that one panel of the state takes before the next panel's turn.
const RUN: usize = 16;

pub(super) struct Recurrence<'a> {
    pub(super) op: &'a DeltaNet,
    /// Queries, keys and values after the convolution, and then the gates.
    pub(super) mixed: InputRows<'a>,
    pub(super) z: InputRows<'a>,
    pub(super) output: OutputRows<'a>,
}

/// One of a chunk's `N` tokens, as all panels of a head see it.
#[derive(Clone, Copy)]
struct ChunkToken<'a, const N: usize> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    /// `sigmoid(b)`: how strongly it writes to the state.
    beta: f32,
    /// What is left, at this token, of the state before the chunk.
    kept: f32,
    /// What is left of the update of each token up to this one.
    left: [f32; N],
    /// The same, times the product of that token's key with this one's key, and with its query.
    by_key: [f32; N],
    by_query: [f32; N],
}

impl<'a> Recurrence<'a> {
    /// Takes one value head through some mixed rows, whose outputs go to the rows from `output`.
    ///
    /// # Safety
    /// No other thread may be using that head's columns in those rows of the output.
    pub(super) unsafe fn advance<S: Simd>(
        &self,
        s: S,
        head: usize,
        state: &mut [f32],
        rows: Range<usize>,
        output: Option<usize>,
    ) {
        let state = bytemuck::cast_slice_mut(state);
        let behind = output.map(|first| rows.start - first);
        for start in rows.clone().step_by(RUN) {
            let run = start..rows.end.min(start + RUN);
            // SAFETY: the caller's promise is the same.
            unsafe {
                let rest = if const { S::TILE_VECTORS == 2 } {
                    self.chunks::<S, 4>(s, head, state, run, behind)
                } else {
                    self.chunks::<S, 2>(s, head, state, run, behind)
                };
                self.chunks::<S, 1>(s, head, state, rest, behind);
            }
        }
    }

    /// Takes as many chunks of `N` tokens as `rows` holds, and returns the rows that are left. Mixed
    /// row `r` has its output in row `r - behind`, or has none.
    ///
    /// # Safety
    /// As for [`advance`](Self::advance).
    unsafe fn chunks<S: Simd, const N: usize>(
        &self,
        s: S,
        head: usize,
        state: &mut [PanelSums],
        rows: Range<usize>,
        behind: Option<usize>,
    ) -> Range<usize> {
        let op = self.op;
        let taken = rows.start..rows.end - rows.len() % N;
        let rest = taken.end..rows.end;
        let columns = head * op.value_dim..(head + 1) * op.value_dim;
        if taken.is_empty() {
            return rest;
        }
        kernel!(s, {
            let mut tokens = [ChunkToken::<N>::BLANK; RUN];
            let chunks = tokens[..taken.len()].as_chunks_mut::<N>().0;
            for (chunk, first) in chunks.iter_mut().zip(taken.clone().step_by(N)) {
                self.describe(s, head, first, chunk);
            }
            if let Some(behind) = behind {
                for row in taken.clone() {
                    prefetch_past(&self.z.row(row - behind)[columns.clone()], 0);
                }
            }
            for (at, panel) in (0..).step_by(PANEL_ROWS).zip(state.chunks_exact_mut(op.key_dim)) {
                for (tokens, first) in chunks.iter().zip(taken.clone().step_by(N)) {
                    for half in (0..2).step_by(vectors::<S, N>()) {
                        let outputs = apply_chunk(s, panel, half, at, tokens);
                        let Some(behind) = behind else { continue };
                        for (row, outputs) in (first - behind..).zip(outputs) {
                            // SAFETY: the caller has this part alone.
                            let out = unsafe { self.output.part(row, columns.clone()) };
                            for (v, &outputs) in outputs[..vectors::<S, N>()].iter().enumerate() {
                                s.write(out, at + (half + v) * LANES, outputs);
                            }
                        }
                    }
                }
            }
            let Some(behind) = behind else { return };
            for row in taken.start - behind..taken.end - behind {
                // SAFETY: the caller has this part alone.
                let out = unsafe { self.output.part(row, columns.clone()) };
                let z = &self.z.row(row)[columns.clone()];
                s.normalise(out, &op.norm);
                for at in (0..out.len()).step_by(LANES) {
                    s.write(out, at, s.mul(s.read(out, at), s.silu(s.read(z, at))));
                }
            }
        });
        rest
    }

    /// Fills in the tokens of the chunk that starts at row `first`.
    #[inline(always)]
    fn describe<S: Simd, const N: usize>(
        &self,
        s: S,
        head: usize,
        first: usize,
        tokens: &mut [ChunkToken<'a, N>; N],
    ) {
        let op = self.op;
        let key_head = op.key_head(head);
        let mut token = ChunkToken::BLANK;
        for (index, row) in (first..first + N).enumerate() {
            let mixed = self.mixed.row(row);
            let gates = &mixed[gates(op, head)];
            let step = gates[0] + op.dt_bias[head];
            token.query = &mixed[channels(op, key_head)];
            token.key = &mixed[channels(op, op.key_heads + key_head)];
            token.value = &mixed[channels(op, 2 * op.key_heads + head)];
            for part in [token.query, token.key, token.value] {
                prefetch_past(part, RUN as isize * self.mixed.row_bytes());
            }

            let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
            let decay = (op.decay[head] * softplus).exp();
            token.beta = 1.0 / (1.0 + (-gates[1]).exp());
            token.kept *= decay;
            for (earlier, other) in tokens[..index].iter().enumerate() {
                token.left[earlier] *= decay;
                token.by_key[earlier] = token.left[earlier] * s.dot(other.key, token.key);
                token.by_query[earlier] = token.left[earlier] * s.dot(other.key, token.query);
            }
            token.by_query[index] = s.dot(token.key, token.query);
            tokens[index] = token;
        }
    }
}

impl<const N: usize> ChunkToken<'_, N> {
    const BLANK: Self = Self {
        query: &[],
        key: &[],
        value: &[],
        beta: 0.0,
        kept: 1.0,
        left: [1.0; N],
        by_key: [0.0; N],
        by_query: [0.0; N],
    };
}

/// The vectors of a panel that one chunk has registers for.
const fn vectors<S: Simd, const N: usize>() -> usize {
    if N == 1 { 2 } else { S::TILE_VECTORS }
}

/// Takes the vectors from `half` of the panel whose first row is `at`, and returns each token's
/// output before the norm.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
fn apply_chunk<S: Simd, const N: usize>(
    s: S,
    panel: &mut [PanelSums],
    half: usize,
    at: usize,
    tokens: &[ChunkToken<'_, N>; N],
) -> [[S::F; 2]; N] {
    let vectors = vectors::<S, N>();
    let half = half.min(2 - vectors);
    let mut keys: [&[f32]; N] = [&[]; N];
    let mut queries: [&[f32]; N] = [&[]; N];
    for t in 0..N {
        keys[t] = &tokens[t].key[..panel.len()];
        queries[t] = &tokens[t].query[..panel.len()];
    }

    // The state times each key, and times each query.
    let mut seen = [[s.zero(); 2]; N];
    let mut outputs = [[s.zero(); 2]; N];
    for element in 0..panel.len() {
        for v in 0..vectors {
            let state = s.load(&panel[element][half + v]);
            for t in 0..N {
                seen[t][v] = s.fma(state, s.splat(keys[t][element]), seen[t][v]);
                outputs[t][v] = s.fma(state, s.splat(queries[t][element]), outputs[t][v]);
            }
        }
    }

    let mut updates = [[s.zero(); 2]; N];
    for v in 0..vectors {
        for t in 0..N {
            let token = &tokens[t];
            let mut seen = s.mul(s.splat(token.kept), seen[t][v]);
            for earlier in 0..t {
                seen = s.fma(s.splat(token.by_key[earlier]), updates[earlier][v], seen);
            }
            let value = s.read(token.value, at + (half + v) * LANES);
            updates[t][v] = s.mul(s.splat(token.beta), s.sub(value, seen));
            outputs[t][v] = s.mul(s.splat(token.kept), outputs[t][v]);
            for other in 0..t + 1 {
                outputs[t][v] =
                    s.fma(s.splat(token.by_query[other]), updates[other][v], outputs[t][v]);
            }
        }
        for t in 0..N {
            updates[t][v] = s.mul(updates[t][v], s.splat(tokens[N - 1].left[t]));
        }
    }

    let kept = s.splat(tokens[N - 1].kept);
    let next_panel = size_of_val(panel) as isize;
    for element in 0..panel.len() {
        if N == 1 {
            prefetch_past(&panel[element], next_panel);
        }
        for v in 0..vectors {
            let state = &mut panel[element][half + v];
            let mut sum = s.mul(s.load(state), kept);
            for t in 0..N {
                sum = s.fma(updates[t][v], s.splat(keys[t][element]), sum);
            }
            s.store(state, sum);
        }
    }
    outputs
}
