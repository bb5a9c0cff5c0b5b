//! A norm on its own.

use super::Shapes;
use crate::error::require;
use crate::{Buffer, Columns, Error, RmsNorm, Vector};

/// `output = norm(x) + bias` for each row `x` of `input`.
#[derive(Clone, Debug)]
pub struct Norm {
    /// Rows of either kind.
    pub input: Buffer,
    /// Whether the row's mean is first taken from it, which makes this a layer norm.
    pub centred: bool,
    /// As wide as `input`.
    pub norm: RmsNorm,
    /// As wide as `input`.
    pub bias: Option<Vector>,
    /// Rows of the same kind as `input`. Their other columns are left alone.
    pub output: Columns,
}

impl Norm {
    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        let input = shapes.of(self.input);
        require!(Shape, self.input != self.output.buffer, "a norm writes over its input");
        self.norm.weight.check("a norm", input.width)?;
        if let Some(bias) = &self.bias {
            bias.check("a norm's bias", input.width)?;
        }
        shapes.expect_part("a norm's output", self.output, input.rows, input.width)
    }
}
