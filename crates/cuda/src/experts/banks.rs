//! Packs the experts' matrices so that each expert begins on a strip.

use std::ops::Range;

use ninfer_program::Mlp;
use ninfer_weights::{Matrix, Row, RowSource};

use super::parameters::{Bank, Finish};
use crate::CudaError;
use crate::driver::Ptr;
use crate::loader::Loader;
use crate::matmul::{TILE_ROWS, Weights};

/// A row of activations, or an expert's rows, rounded up to whole strips.
pub(super) fn padded(width: usize) -> usize {
    width.next_multiple_of(TILE_ROWS)
}

/// Where some experts' activations are.
#[derive(Clone, Copy)]
pub(super) struct Activations {
    pub(super) normalised: Ptr,
    pub(super) inner: Ptr,
    pub(super) results: Ptr,
}

/// The projections of some experts. `up` is absent when `gate` holds both.
#[derive(Default)]
pub(super) struct MlpBanks {
    pub(super) gate: Bank,
    pub(super) up: Bank,
    pub(super) down: Bank,
}

pub(super) struct Packer<'a, 'b> {
    pub(super) weights: &'a mut Weights,
    pub(super) loader: &'a mut Loader<'b>,
}

impl Packer<'_, '_> {
    pub(super) fn mlp(&mut self, mlp: &Mlp, at: Activations) -> Result<MlpBanks, CudaError> {
        let (width, inner) = (mlp.width(), [at.normalised, at.inner]);
        let (gate, up) = if mlp.gate.format() == mlp.up.format() {
            (self.bank(&[&mlp.gate, &mlp.up], width, Finish::Gated, inner)?, Bank::default())
        } else {
            let gate = self.bank(&[&mlp.gate], width, Finish::Gate, inner)?;
            (gate, self.bank(&[&mlp.up], width, Finish::Up, inner)?)
        };
        let down = self.bank(&[&mlp.down], mlp.gate.cols(), Finish::Result, [at.inner, at.results]);
        Ok(MlpBanks { gate, up, down: down? })
    }

    /// A bank of experts that each have `width` rows in every one of `parts`.
    pub(super) fn bank(
        &mut self,
        parts: &[&Matrix],
        width: usize,
        finish: Finish,
        [inputs, outputs]: [Ptr; 2],
    ) -> Result<Bank, CudaError> {
        let (first, expert_rows) = (parts[0], parts.len() * padded(width));
        let parts: Vec<Matrix> = parts.iter().copied().cloned().collect();
        let source = Interleaved { parts: parts.clone(), width };
        let rows = first.rows() / width * expert_rows;
        let whole = Matrix::new(first.format(), rows, first.cols(), source);
        Ok(Bank {
            weights: self.weights.arranged(self.loader, &whole, &parts)?,
            inputs,
            outputs,
            input_stride: padded(first.cols()) as u32,
            output_stride: padded(width) as u32,
            strips: (expert_rows / TILE_ROWS) as u32,
            width: width as u32,
            finish,
            padding: 0,
        })
    }
}

/// Strips that take equally many rows from each part. An expert's last row repeats as its padding.
struct Interleaved {
    parts: Vec<Matrix>,
    width: usize,
}

impl Interleaved {
    /// The part, and the row of it, that a packed row holds.
    fn locate(&self, index: usize) -> (usize, usize) {
        let run = TILE_ROWS / self.parts.len();
        let row = index / TILE_ROWS * run + index % run;
        let (expert, within) = (row / padded(self.width), row % padded(self.width));
        (index % TILE_ROWS / run, expert * self.width + within.min(self.width - 1))
    }
}

impl RowSource for Interleaved {
    fn read(&self, index: usize, row: &mut Row) {
        let (part, index) = self.locate(index);
        self.parts[part].read(index, row);
    }

    fn release(&self, rows: Range<usize>) {
        for part in &self.parts {
            part.release_rows(self.locate(rows.start).1..self.locate(rows.end).1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_expert_begins_a_strip_with_gate_over_up() {
        let part = Matrix::from_values(1, vec![0.0; 2 * 19]);
        let pair = Interleaved { parts: vec![part.clone(), part], width: 19 };
        let located = [0, 7, 8, 16, 34, 35, 63, 64, 72, 128].map(|index| pair.locate(index));
        let expected =
            [(0, 0), (0, 7), (1, 0), (0, 8), (0, 18), (0, 18), (1, 18), (0, 19), (1, 19), (0, 38)];
        assert_eq!(located, expected);
    }
}
