//! Takes tensors from a file only in the shapes that the config expects, and cuts fused ones apart.

use std::cell::RefCell;
use std::collections::BTreeSet;

use ninfer_weights::{Matrix, Tensors};

use crate::Error;
use crate::config::Config;
use crate::parameter::{Parameter, Part, Slot};

pub(super) struct Shaped<'a> {
    pub(super) tensors: &'a Tensors,
    pub(super) config: &'a Config,
    taken: RefCell<BTreeSet<String>>,
}

impl<'a> Shaped<'a> {
    pub(super) fn new(tensors: &'a Tensors, config: &'a Config) -> Self {
        Self { tensors, config, taken: RefCell::default() }
    }

    /// The tensor `name`, which must have `shape` but for dimensions of 1. The last dimension
    /// becomes the columns.
    pub(super) fn get(&self, name: &str, shape: &[usize]) -> Result<Matrix, Error> {
        let tensor = self.tensors.get(name)?;
        let significant =
            |shape: &[usize]| shape.iter().copied().filter(|&n| n != 1).collect::<Vec<_>>();
        let (matrix, cols) = (tensor.matrix(), shape[shape.len() - 1]);
        if significant(tensor.shape()) != significant(shape) || cols > matrix.cols() {
            let shape = significant(shape);
            return Err(self.error(format!(
                "tensor {name:?} has the shape {:?}, and the config calls for {shape:?}; they do not belong together, so get the model again",
                tensor.shape()
            )));
        }
        self.taken.borrow_mut().insert(name.to_owned());
        if matrix.cols() == cols {
            Ok(matrix)
        } else {
            Ok(Matrix::from_values(cols, self.finite(name, &matrix)?))
        }
    }

    /// The tensor `name`, which is `slot` as it stands.
    pub(super) fn whole(&self, name: &str, slot: Slot) -> Result<Matrix, Error> {
        let matrix = self.get(name, &[slot.rows, slot.cols])?;
        if slot.parameter.is_packed() {
            return Ok(matrix);
        }
        Ok(Matrix::from_values(slot.cols, self.finite(name, &matrix)?))
    }

    /// The rows of `slot` in a tensor that stacks `parts`, one whole matrix after another.
    pub(super) fn member(&self, name: &str, parts: &[Part], slot: Slot) -> Result<Matrix, Error> {
        let rows = |&part: &Part| self.rows(Parameter { part, ..slot.parameter }, slot);
        let start = parts.iter().take_while(|&&part| part != slot.parameter.part).map(rows).sum();
        let whole = self.get(name, &[parts.iter().map(rows).sum(), slot.cols])?;
        Ok(whole.slice(start..start + slot.rows))
    }

    /// The rows of a part that shares a tensor with `slot`.
    fn rows(&self, parameter: Parameter, slot: Slot) -> usize {
        use Part::*;
        match parameter.part {
            Query | AttentionGate => self.config.attention.query_width(),
            Key | Value => self.config.attention.kv_width(),
            DeltaQuery | DeltaKey => self.config.delta_net(parameter).key_width(),
            DeltaValue | DeltaZ => self.config.delta_net(parameter).value_width(),
            Router => self.config.stacked(Parameter { part: ExpertGate, ..parameter }),
            SharedScore => 1,
            // The rest share a tensor only with their equals.
            _ => slot.rows,
        }
    }

    /// The query or the gate, from a tensor that has one head of each in turn.
    pub(super) fn query_or_gate(&self, name: &str, slot: Slot) -> Result<Matrix, Error> {
        let both = self.get(name, &[2 * slot.rows, slot.cols])?;
        Ok(alternate(&both, self.config.attention.head_dim, slot.parameter.part != Part::Query))
    }

    /// The routed gates or ups, from a tensor that has each expert's gate and then its up.
    pub(super) fn gates_or_ups(&self, name: &str, slot: Slot) -> Result<Matrix, Error> {
        let experts = self.config.stacked(slot.parameter);
        let both = self.get(name, &[experts, 2 * slot.rows / experts, slot.cols])?;
        Ok(alternate(&both, slot.rows / experts, slot.parameter.part == Part::ExpertUp))
    }

    /// One routed matrix, from a tensor whose first dimension is the expert.
    pub(super) fn stacked_experts(&self, name: &str, slot: Slot) -> Result<Matrix, Error> {
        let experts = self.config.stacked(slot.parameter);
        self.get(name, &[experts, slot.rows / experts, slot.cols])
    }

    /// One routed matrix, from a tensor for each expert.
    pub(super) fn single_experts(
        &self,
        name: impl Fn(usize) -> String,
        slot: Slot,
    ) -> Result<Matrix, Error> {
        let experts = self.config.stacked(slot.parameter);
        let get = |expert| self.get(&name(expert), &[slot.rows / experts, slot.cols]);
        let parts = (0..experts).map(get).collect::<Result<Vec<_>, _>>()?;
        Matrix::stack(&parts).ok_or_else(|| {
            self.error(format!(
                "{:?} and the same matrix of the other experts differ in format, which is not supported; choose another quantisation of the model",
                name(0)
            ))
        })
    }

    /// The convolution, from a tensor that has a row of taps for each channel.
    pub(super) fn convolution(&self, name: &str, slot: Slot) -> Result<Matrix, Error> {
        let (taps, channels) = (slot.rows, slot.cols);
        let values = self.finite(name, &self.get(name, &[channels, taps])?)?;
        let by_tap = (0..taps).flat_map(|tap| values.iter().copied().skip(tap).step_by(taps));
        Ok(Matrix::from_values(channels, by_tap.collect()))
    }

    /// The tensors that nothing has asked for.
    pub(super) fn left_over(&self) -> impl Iterator<Item = &str> {
        self.tensors.names().filter(|name| !self.taken.borrow().contains(*name))
    }

    pub(super) fn error(&self, reason: String) -> Error {
        Error::model(self.tensors.path(), reason)
    }

    pub(super) fn finite(&self, name: &str, matrix: &Matrix) -> Result<Vec<f32>, Error> {
        let values = matrix.to_values();
        matrix.release();
        if values.iter().all(|value| value.is_finite()) {
            return Ok(values);
        }
        Err(self.error(format!("tensor {name:?} has a value that is not a number; the file is damaged, so get the model again")))
    }
}

/// Every other run of `run` rows, from the first or from the `second`.
pub(super) fn alternate(both: &Matrix, run: usize, second: bool) -> Matrix {
    let starts = (usize::from(second) * run..both.rows()).step_by(2 * run);
    let runs: Vec<_> = starts.map(|start| both.slice(start..start + run)).collect();
    Matrix::stack(&runs).expect("the runs of one matrix are alike")
}
