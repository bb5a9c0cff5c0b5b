//! The gated delta rule.
//!
//! The rows of a head's state do not interact, so 32 of them lie across the lanes and stay in the
//! nearest cache through a run of tokens. A *leap* takes a few tokens in two passes over the state:
//! one meets all their keys and queries, and the other adds all their updates. What the tokens
//! would have seen of each other's updates is made up in between, from their products.

use std::ops::Range;

use ninfer_program::DeltaNet;

use super::{channels, gates};
use crate::matmul::{STRIP, Sums};
use crate::memory::prefetch_past;
use crate::simd::{LANES, Math, Simd, kernel};
use crate::table::{Output, Table};

/// Tokens that one strip of the state takes before the next strip's turn.
const RUN: usize = 16;

pub(super) struct Recurrence<'a> {
    pub(super) op: &'a DeltaNet,
    /// Queries, keys and values after the convolution, and then the gates.
    pub(super) mixed: Table<'a>,
    pub(super) z: Table<'a>,
    pub(super) output: Output<'a>,
}

/// One of a leap's `N` tokens, as all strips of a head see it.
#[derive(Clone, Copy)]
struct Token<'a, const N: usize> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    written: f32,
    /// What is left, at this token, of the state before the leap.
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
                    self.leaps::<S, 4>(s, head, state, run, behind)
                } else {
                    self.leaps::<S, 2>(s, head, state, run, behind)
                };
                self.leaps::<S, 1>(s, head, state, rest, behind);
            }
        }
    }

    /// Takes as many leaps of `N` as `rows` holds, and returns the rows that are left. The
    /// outputs' rows are `behind` those.
    ///
    /// # Safety
    /// As for [`advance`](Self::advance).
    unsafe fn leaps<S: Simd, const N: usize>(
        &self,
        s: S,
        head: usize,
        state: &mut [Sums],
        rows: Range<usize>,
        behind: Option<usize>,
    ) -> Range<usize> {
        let (op, taken) = (self.op, rows.start..rows.end - rows.len() % N);
        let (rest, columns) = (taken.end..rows.end, head * op.value_dim..(head + 1) * op.value_dim);
        if taken.is_empty() {
            return rest;
        }
        kernel!(s, {
            let mut tokens = [Token::<N>::BLANK; RUN];
            let leaps = tokens[..taken.len()].as_chunks_mut::<N>().0;
            for (leap, first) in leaps.iter_mut().zip(taken.clone().step_by(N)) {
                self.describe(s, head, first, leap);
            }
            if let Some(behind) = behind {
                for row in taken.clone() {
                    prefetch_past(&self.z.row(row - behind)[columns.clone()], 0);
                }
            }
            for (at, strip) in (0..).step_by(STRIP).zip(state.chunks_exact_mut(op.key_dim)) {
                for (tokens, first) in leaps.iter().zip(taken.clone().step_by(N)) {
                    for half in (0..2).step_by(vectors::<S, N>()) {
                        let recalled = leap(s, strip, half, at, tokens);
                        let Some(behind) = behind else { continue };
                        for (row, recalled) in (first - behind..).zip(recalled) {
                            // SAFETY: the caller has this part alone.
                            let out = unsafe { self.output.part(row, columns.clone()) };
                            for (v, &recalled) in recalled[..vectors::<S, N>()].iter().enumerate() {
                                s.write(out, at + (half + v) * LANES, recalled);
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

    /// Fills in the tokens of the leap that starts at row `first`.
    #[inline(always)]
    fn describe<S: Simd, const N: usize>(
        &self,
        s: S,
        head: usize,
        first: usize,
        tokens: &mut [Token<'a, N>; N],
    ) {
        let (op, key_head) = (self.op, self.op.key_head(head));
        let mut token = Token::BLANK;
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
            token.written = 1.0 / (1.0 + (-gates[1]).exp());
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

impl<const N: usize> Token<'_, N> {
    const BLANK: Self = Self {
        query: &[],
        key: &[],
        value: &[],
        written: 0.0,
        kept: 1.0,
        left: [1.0; N],
        by_key: [0.0; N],
        by_query: [0.0; N],
    };
}

/// The vectors of a strip that one leap has registers for.
const fn vectors<S: Simd, const N: usize>() -> usize {
    if N == 1 { 2 } else { S::TILE_VECTORS }
}

/// Takes the vectors from `half` of the strip whose first row is `at`, and returns what each token
/// recalls.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
fn leap<S: Simd, const N: usize>(
    s: S,
    strip: &mut [Sums],
    half: usize,
    at: usize,
    tokens: &[Token<'_, N>; N],
) -> [[S::F; 2]; N] {
    let vectors = vectors::<S, N>();
    let half = half.min(2 - vectors);
    let (mut keys, mut queries): ([&[f32]; N], [&[f32]; N]) = ([&[]; N], [&[]; N]);
    for t in 0..N {
        (keys[t], queries[t]) = (&tokens[t].key[..strip.len()], &tokens[t].query[..strip.len()]);
    }

    let (mut seen, mut recalled) = ([[s.zero(); 2]; N], [[s.zero(); 2]; N]);
    for element in 0..strip.len() {
        for v in 0..vectors {
            let state = s.load(&strip[element][half + v]);
            for t in 0..N {
                seen[t][v] = s.fma(state, s.splat(keys[t][element]), seen[t][v]);
                recalled[t][v] = s.fma(state, s.splat(queries[t][element]), recalled[t][v]);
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
            updates[t][v] = s.mul(s.splat(token.written), s.sub(value, seen));
            recalled[t][v] = s.mul(s.splat(token.kept), recalled[t][v]);
            for other in 0..t + 1 {
                recalled[t][v] =
                    s.fma(s.splat(token.by_query[other]), updates[other][v], recalled[t][v]);
            }
        }
        for t in 0..N {
            updates[t][v] = s.mul(updates[t][v], s.splat(tokens[N - 1].left[t]));
        }
    }

    let (kept, next_strip) = (s.splat(tokens[N - 1].kept), size_of_val(strip) as isize);
    for element in 0..strip.len() {
        if N == 1 {
            prefetch_past(&strip[element], next_strip);
        }
        for v in 0..vectors {
            let state = &mut strip[element][half + v];
            let mut sum = s.mul(s.load(state), kept);
            for t in 0..N {
                sum = s.fma(updates[t][v], s.splat(keys[t][element]), sum);
            }
            s.store(state, sum);
        }
    }
    recalled
}
