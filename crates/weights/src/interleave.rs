//! Matrices whose rows take turns. Kernels read a gate and an up projection in this order, so that
//! both factors of a SwiGLU reach the same thread.

use std::ops::Range;

use crate::{Matrix, Row, RowSource};

/// The order in which the rows of several matrices of one shape take turns.
///
/// With two parts and runs of 2, the rows are `a0 a1 b0 b1 a2 a3 b2 b3 ...`. Each expert's rows
/// are padded, by repeating its last, so that the next expert begins a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Interleaving {
    /// The number of matrices.
    pub parts: usize,
    /// The rows that one matrix gives in a turn.
    pub run: usize,
    /// One expert's rows in each matrix. A dense matrix is one expert.
    pub expert_rows: usize,
    /// The same after padding: a multiple of `run`.
    pub padded_rows: usize,
}

/// Where an interleaved row comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceRow {
    /// Which of the matrices.
    pub part: usize,
    /// The row in it.
    pub row: usize,
}

impl Interleaving {
    /// The source of interleaved row `index`.
    pub fn source(&self, index: usize) -> SourceRow {
        let turn = index / (self.parts * self.run);
        let padded_row = turn * self.run + index % self.run;
        let expert = padded_row / self.padded_rows;
        let within = (padded_row % self.padded_rows).min(self.expert_rows - 1);
        SourceRow { part: index / self.run % self.parts, row: expert * self.expert_rows + within }
    }
}

impl Matrix {
    /// The rows of `parts`, which have one format and shape, in the given order.
    pub fn interleave(parts: &[Self], order: Interleaving) -> Self {
        let first = &parts[0];
        let shape = |part: &Self| (part.format(), part.rows(), part.cols());
        assert!(parts.iter().all(|part| shape(part) == shape(first)), "unlike parts: {parts:?}");
        assert_eq!(order.parts, parts.len());
        assert!(order.padded_rows >= order.expert_rows, "{order:?} drops rows");
        assert!(order.padded_rows.is_multiple_of(order.run), "{order:?} splits a run");

        let experts = first.rows() / order.expert_rows;
        let rows = experts * order.padded_rows * order.parts;
        let narrow = parts.iter().all(Self::allows_narrow_inputs);
        first
            .like(rows, InterleavedRows { parts: parts.to_vec(), order })
            .with_narrow_inputs(narrow)
    }
}

struct InterleavedRows {
    parts: Vec<Matrix>,
    order: Interleaving,
}

impl RowSource for InterleavedRows {
    fn read(&self, index: usize, row: &mut Row) {
        let source = self.order.source(index);
        self.parts[source.part].read(source.row, row);
    }

    fn release(&self, rows: Range<usize>) {
        // Within a turn the source's row falls back, so only whole turns are given up.
        let turn = self.order.parts * self.order.run;
        let first_row = |index: usize| self.order.source(index - index % turn).row;
        for part in &self.parts {
            part.release_rows(first_row(rows.start)..first_row(rows.end));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_expert_begins_a_turn_and_repeats_its_last_row() {
        let gate = Matrix::from_values(1, vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        let up = Matrix::from_values(1, vec![10.0, 11.0, 12.0, 13.0, 14.0, 15.0]);
        let order = Interleaving { parts: 2, run: 2, expert_rows: 3, padded_rows: 4 };
        let values = Matrix::interleave(&[gate, up], order).to_values();
        assert_eq!(values[..8], [0.0, 1.0, 10.0, 11.0, 2.0, 2.0, 12.0, 12.0]);
        assert_eq!(values[8..], [3.0, 4.0, 13.0, 14.0, 5.0, 5.0, 15.0, 15.0]);
    }
}
