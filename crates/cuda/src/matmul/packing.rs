//! How a program's matrices become one matrix on the card.

use ninfer_weights::{Interleaving, Matrix};

/// Matrices of one format and width, and the order of their rows.
#[derive(Clone)]
pub(crate) struct Packing {
    pub(crate) parts: Vec<Matrix>,
    /// Without one, the parts follow each other.
    pub(crate) interleaving: Option<Interleaving>,
}

impl Packing {
    pub(crate) fn stacked(parts: &[Matrix]) -> Self {
        Self { parts: parts.to_vec(), interleaving: None }
    }

    /// The parts are alike in shape too.
    pub(crate) fn interleaved(parts: &[Matrix], order: Interleaving) -> Self {
        Self { parts: parts.to_vec(), interleaving: Some(order) }
    }

    /// All rows, as the card has them.
    pub(crate) fn whole(&self) -> Matrix {
        match self.interleaving {
            Some(order) => Matrix::interleave(&self.parts, order),
            None => Matrix::stack(&self.parts).expect("the parts are alike"),
        }
    }
}
