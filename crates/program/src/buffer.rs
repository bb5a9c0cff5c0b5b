//! Activation buffers: row-major, with one row per token or per logits request of the step.

use std::fmt;

/// Names one of [`Program::buffers`](crate::Program::buffers). Its values are real numbers that a
/// back end may hold in as few as 16 bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Buffer(pub(crate) usize);

impl Buffer {
    /// The position in [`Program::buffers`](crate::Program::buffers).
    pub fn index(self) -> usize {
        self.0
    }

    /// The part of each row that begins at column `start`.
    pub fn columns(self, start: usize) -> Columns {
        Columns { buffer: self, start }
    }
}

/// Part of each row of a buffer. The op that reads it says how wide it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Columns {
    /// The buffer.
    pub buffer: Buffer,
    /// The first column.
    pub start: usize,
}

/// What a buffer has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// Each token of the step, span after span.
    Tokens,
    /// Each logits request of the step, span after span. Ops on such rows are skipped when there are none.
    Logits,
}

/// The shape of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferShape {
    /// What the rows stand for.
    pub rows: Rows,
    /// Values in each row.
    pub width: usize,
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "b{}", self.0)
    }
}

impl fmt::Debug for Columns {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}[{}..]", self.buffer, self.start)
    }
}
