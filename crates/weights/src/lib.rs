//! Numeric weight formats and the files that hold them.
//!
//! Every file format is read into a [`Matrix`]: a lazy source of [`Row`]s in one [`Format`]. Back
//! ends repack those rows into their own layout without changing a code.

mod format;
mod matrix;
pub mod minifloat;
mod random;
mod row;

pub use format::{Code, Format, IQ4_LEVELS, Scaling};
pub use matrix::{Matrix, MatrixId, RowSource};
pub use row::Row;
