//! The ops that fill, move and read out rows.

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

/// `output[t] = embeds[t][start..start + width]`, from the span's [`InputEmbeds`](crate::InputEmbeds).
#[derive(Clone, Debug)]
pub struct LoadEmbeds {
    /// The first column to take.
    pub start: usize,
    /// Whether a token may come without an embedding. Its row then keeps what `output` held.
    pub partial: bool,
    /// One row per token.
    pub output: Buffer,
}

/// Begins a [stage](crate::Program::stages) that is not the first: `output` holds what the host has
/// [written](crate::Executor::write_rows) to it since the last step.
#[derive(Clone, Debug)]
pub struct Receive {
    /// One row per token.
    pub output: Buffer,
}

/// Ends a [stage](crate::Program::stages) that is not the last, in place of a [`Select`]: `input` is
/// kept for the host to [read](crate::Executor::read_rows), and no logits request is answered.
#[derive(Clone, Debug)]
pub struct Emit {
    /// One row per token.
    pub input: Buffer,
}

/// Which rows a [`Gather`] copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GatherRows {
    /// Those of each span's last `logit_rows.len() * group` tokens, to one row per logits request.
    Logits {
        /// How many consecutive rows are laid side by side.
        group: usize,
    },
    /// `output[t] = input[span.previous_row + t]` for each span's token `t`, where `input` holds what the
    /// previous step, of either pass, left in it.
    PreviousHidden,
}

/// Copies rows.
#[derive(Clone, Debug)]
pub struct Gather {
    /// One row per token.
    pub input: Buffer,
    /// Which rows.
    pub rows: GatherRows,
    /// The copies.
    pub output: Buffer,
}

/// Turns each row of logits into the [`LogitsOutput`](crate::LogitsOutput) that was asked for.
/// A tower has no vocabulary: its "logits" are its output rows, which are asked for whole.
#[derive(Clone, Debug)]
pub struct Select {
    /// One row per logits request.
    pub logits: Buffer,
    /// The number of leading columns that are tokens. The rest are padding, and are ignored.
    pub vocab: usize,
}

impl Embed {
    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        shapes.expect("an embedding", self.output, Rows::Tokens, self.table.cols())
    }
}

impl LoadEmbeds {
    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        shapes.expect_part("input embeddings", self.output.columns(0), Rows::Tokens, 1)
    }
}

impl Gather {
    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        let width = shapes.of(self.input).width;
        shapes.expect("a gather's input", self.input, Rows::Tokens, width)?;
        require!(Shape, self.input != self.output, "a gather writes over its input");
        let (rows, group) = match self.rows {
            GatherRows::Logits { group } => (Rows::Logits, group),
            GatherRows::PreviousHidden => (Rows::Tokens, 1),
        };
        require!(Shape, group > 0, "a gather takes no rows");
        shapes.expect("a gather's output", self.output, rows, width.saturating_mul(group))
    }
}

impl Select {
    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        require!(Shape, self.vocab > 0, "the vocabulary is empty");
        shapes.expect_part("the logits", self.logits.columns(0), Rows::Logits, self.vocab)
    }
}
