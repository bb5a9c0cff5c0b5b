//! Small weights, which are held in single precision.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::Error;
use crate::error::require;

/// A shared list of weights.
#[derive(Clone, PartialEq)]
pub struct Vector(Arc<[f32]>);

impl Vector {
    pub(super) fn check(&self, what: &str, length: usize) -> Result<(), Error> {
        require!(Shape, self.len() == length, "{what} has {} values, not {length}", self.len());
        Ok(())
    }
}

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0
    }
}

impl From<Vec<f32>> for Vector {
    fn from(values: Vec<f32>) -> Self {
        Self(values.into())
    }
}

impl FromIterator<f32> for Vector {
    fn from_iter<I: IntoIterator<Item = f32>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl fmt::Debug for Vector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "f32[{}]", self.len())
    }
}

/// `x / sqrt(mean(x²) + epsilon) * weight`
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// The factor for each element. Families that scale by `1 + w` have added the one.
    pub weight: Vector,
    /// Keeps the divisor from zero.
    pub epsilon: f32,
}
