//! The ops at a program's two ends.

use ninfer_weights::Matrix;

use super::Shapes;
use crate::error::require;
use crate::{Buffer, Error, Rows};

/// `output[t] = table[token[t]]`
#[derive(Clone, Debug)]
pub struct Embed {
    /// One row per token id. It may also be a [`Linear`](crate::Linear)'s matrix.
    pub table: Matrix,
    /// One row per token.
    pub output: Buffer,
}

/// Copies the rows of each span's last `picks.len()` tokens.
#[derive(Clone, Debug)]
pub struct Gather {
    /// One row per token.
    pub input: Buffer,
    /// One row per pick.
    pub output: Buffer,
}

/// Turns each row of logits into the [`Selection`](crate::Selection) that its pick asks for.
#[derive(Clone, Debug)]
pub struct Select {
    /// One row per pick.
    pub logits: Buffer,
    /// The number of leading columns that are tokens. The rest are padding, and are ignored.
    pub vocab: usize,
}

impl Embed {
    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        shapes.expect("an embedding", self.output, Rows::Tokens, self.table.cols())
    }
}

impl Gather {
    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        let width = shapes.of(self.input).width;
        shapes.expect("a gather's input", self.input, Rows::Tokens, width)?;
        shapes.expect("a gather's output", self.output, Rows::Picks, width)
    }
}

impl Select {
    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        require!(Shape, self.vocab > 0, "the vocabulary is empty");
        shapes.expect_part("the logits", self.logits.columns(0), Rows::Picks, self.vocab)
    }
}
