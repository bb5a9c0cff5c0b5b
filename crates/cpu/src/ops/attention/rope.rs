//! RoPE.

use ninfer_program::{RmsNorm, Rope};

use crate::activations::piece;
use crate::memory::SharedSlice;
use crate::ops::StepSpans;
use crate::pool::ThreadPool;
use crate::simd::{LANES, Math, Simd};

const TASK_TOKENS: usize = 16;

/// The cosines and sines of each token of a step, kept from layer to layer while RoPE stays the same.
#[derive(Default)]
pub(crate) struct CpuRopeTable {
    rope: Option<Rope>,
    pairs: usize,
    table: Vec<f32>,
}

impl CpuRopeTable {
    /// Starts a new step.
    pub(crate) fn forget(&mut self) {
        self.rope = None;
    }

    pub(super) fn prepare(&mut self, rope: &Rope, step: &StepSpans<'_>, pool: &mut ThreadPool) {
        if self.rope.as_ref() == Some(rope) {
            return;
        }
        let pairs = rope.frequencies.len();
        self.rope = Some(rope.clone());
        self.pairs = pairs;
        self.table.resize(step.tokens * 2 * pairs, 0.0);
        let table = SharedSlice::new(&mut self.table);
        pool.run(step.tokens.div_ceil(TASK_TOKENS), &|task, _| {
            for row in piece(task, TASK_TOKENS, step.tokens) {
                let (span, index) = step.locate(row);
                let coordinate = span.coordinate(index);
                // SAFETY: each row belongs to one task.
                let cos_sin = unsafe { table.nth(row, 2 * pairs) };
                for (pair, frequency) in rope.frequencies.iter().enumerate() {
                    let (sin, cos) = (coordinate[rope.axis(pair)] as f32 * frequency).sin_cos();
                    cos_sin[pair] = cos * rope.amplitude;
                    cos_sin[pairs + pair] = sin * rope.amplitude;
                }
            }
        });
    }

    /// Normalises and rotates a head of the token in `row`.
    #[inline(always)]
    pub(super) fn apply<S: Simd>(
        &self,
        s: S,
        row: usize,
        norm: Option<&RmsNorm>,
        head: &mut [f32],
    ) {
        if let Some(norm) = norm {
            s.normalise(head, norm);
        }
        let pairs = self.pairs;
        let (cosines, sines) = self.table[row * 2 * pairs..][..2 * pairs].split_at(pairs);
        let (xs, ys) = head[..2 * pairs].split_at_mut(pairs);
        for at in (0..pairs).step_by(LANES) {
            let (x, y) = (s.read(xs, at), s.read(ys, at));
            let (cos, sin) = (s.read(cosines, at), s.read(sines, at));
            s.write(xs, at, s.sub(s.mul(x, cos), s.mul(y, sin)));
            s.write(ys, at, s.add(s.mul(y, cos), s.mul(x, sin)));
        }
    }
}
