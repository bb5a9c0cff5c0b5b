//! Projections: products with a bias, an activation, a gate or a residual add.

use std::ops::Range;

use ninfer_program::{Epilogue, Linear};

use super::Context;
use crate::matmul::{Input, MOST_ROWS, STRIP, Sums, Weights};
use crate::memory::{Scratch, prefetch_past};
use crate::pool::Pool;
use crate::simd::{LANES, Math, Simd, kernel};
use crate::table::{Output, piece};

/// Output rows lie too far apart for the processor to see a stream, so they are fetched this early.
const ROWS_AHEAD: usize = 12;

pub(crate) fn linear<S: Simd>(op: &Linear, context: Context<'_, S>) {
    let Context { s, pool, inputs, output, width, rows, weights, mut workspace, .. } = context;
    let source = inputs.table(op.input);
    let input = Input::prepare(s, pool, source, op.norm.as_ref(), weights, &mut workspace);
    let output = Output::new(output, width);
    let bias = op.bias.as_deref().unwrap_or_default();
    Projection { input: &input, weights, bias, finish: op.epilogue, output: &output }
        .run(s, pool, rows);
}

/// Matrices side by side, or a gate and an up projection, with where their results go.
pub(super) struct Projection<'a> {
    pub(super) input: &'a Input<'a>,
    pub(super) weights: &'a [Weights<'a>],
    /// Empty if there is none.
    pub(super) bias: &'a [f32],
    pub(super) finish: Epilogue,
    pub(super) output: &'a Output<'a>,
}

impl Projection<'_> {
    /// Strips of output.
    pub(super) fn strips(&self) -> usize {
        match self.finish {
            Epilogue::SwiGlu => self.weights[0].strips(),
            _ => self.weights.iter().map(Weights::strips).sum(),
        }
    }

    /// Projects `rows`, which count up from zero.
    pub(super) fn run<S: Simd>(&self, s: S, pool: &mut Pool, rows: &[u32]) {
        // Equal bands of whole tiles. A thread's run of tasks shares a band, and keeps it cached.
        let band = rows.len().div_ceil(rows.len().div_ceil(MOST_ROWS)).next_multiple_of(12);
        let strips = self.strips();
        pool.run(rows.len().div_ceil(band) * strips, &|task, scratch| {
            let band = piece(task / strips, band, rows.len());
            // SAFETY: each strip of each band belongs to one task.
            unsafe { self.strip(s, 0, task % strips, &rows[band.clone()], band.start, scratch) };
        });
    }

    /// Projects at most [`MOST_ROWS`] input rows onto one strip of the output rows from `first`.
    ///
    /// # Safety
    /// No other thread may be using that part of the output.
    pub(super) unsafe fn strip<S: Simd>(
        &self,
        s: S,
        expert: usize,
        strip: usize,
        rows: &[u32],
        first: usize,
        mut scratch: Scratch<'_>,
    ) {
        let (weights, strip, columns) = self.locate(strip);
        let sums = scratch.take::<Sums>(rows.len());
        weights.strip(expert, strip).multiply(s, self.input, rows, sums, scratch.rest());
        let mut ups: &mut [Sums] = &mut [];
        if self.finish == Epilogue::SwiGlu {
            ups = scratch.take(rows.len());
            self.weights[1].strip(expert, strip).multiply(s, self.input, rows, ups, scratch);
        }
        kernel!(s, {
            let (mut bias, mut up_bias) = ([s.zero(); 2], [s.zero(); 2]);
            for v in (0..2).filter(|_| !self.bias.is_empty()) {
                bias[v] = s.read(self.bias, columns.start + v * LANES);
                up_bias[v] = s.read(self.bias, weights.rows + columns.start + v * LANES);
            }
            for (row, sums) in sums.iter().enumerate() {
                // SAFETY: the caller has this part alone.
                let out = unsafe { self.output.part(first + row, columns.clone()) };
                if row + ROWS_AHEAD < rows.len() {
                    prefetch_past(out, ROWS_AHEAD as isize * self.output.row_bytes());
                }
                for v in 0..2 {
                    let sum = s.add(s.load(&sums[v]), bias[v]);
                    let value = match self.finish {
                        Epilogue::Store => sum,
                        Epilogue::Gelu => s.gelu(sum),
                        Epilogue::GeluTanh => s.gelu_tanh(sum),
                        Epilogue::Add => s.add(sum, s.read(out, v * LANES)),
                        Epilogue::SwiGlu => {
                            s.mul(s.silu(sum), s.add(s.load(&ups[row][v]), up_bias[v]))
                        }
                    };
                    s.write(out, v * LANES, value);
                }
            }
        });
    }

    /// The matrix behind a strip of the output, the strip's number there, and its columns.
    fn locate(&self, mut strip: usize) -> (&Weights<'_>, usize, Range<usize>) {
        let (mut matrix, mut before) = (0, 0);
        while strip >= self.weights[matrix].strips() {
            strip -= self.weights[matrix].strips();
            before += self.weights[matrix].rows;
            matrix += 1;
        }
        let columns = piece(strip, STRIP, self.weights[matrix].rows);
        (&self.weights[matrix], strip, before + columns.start..before + columns.end)
    }
}
