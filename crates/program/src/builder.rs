//! Assembles a program, checks it, and lets values that are never alive together share a buffer.

use std::collections::HashMap;

use ninfer_weights::Matrix;

use crate::error::require;
use crate::ops::Shapes;
use crate::{
    Buffer, BufferShape, Embed, Error, Finish, Gather, Linear, Op, Program, RmsNorm, Rows, Select,
};

/// Collects ops in the order that they run.
#[derive(Debug, Default)]
pub struct Builder {
    values: Vec<BufferShape>,
    ops: Vec<Op>,
}

impl Builder {
    /// A new value for an op to write.
    pub fn buffer(&mut self, rows: Rows, width: usize) -> Buffer {
        self.values.push(BufferShape { rows, width });
        Buffer(self.values.len() - 1)
    }

    /// Appends any op.
    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// Appends an [`Embed`] and returns its output.
    pub fn embed(&mut self, table: Matrix) -> Buffer {
        let output = self.buffer(Rows::Tokens, table.cols());
        self.push(Op::Embed(Embed { table, output }));
        output
    }

    /// Appends a [`Linear`] without bias that makes a new value, and returns that.
    pub fn project(
        &mut self,
        input: Buffer,
        norm: Option<RmsNorm>,
        matrices: Vec<Matrix>,
        finish: Finish,
    ) -> Buffer {
        let output = self.buffer(self.values[input.0].rows, finish.width(&matrices));
        self.push(Op::Linear(Linear { input, norm, matrices, bias: None, finish, output }));
        output
    }

    /// Appends `residual += matrix * input`.
    pub fn project_onto(&mut self, input: Buffer, matrix: Matrix, residual: Buffer) {
        self.push(Op::Linear(Linear {
            input,
            norm: None,
            matrices: vec![matrix],
            bias: None,
            finish: Finish::Add,
            output: residual,
        }));
    }

    /// Appends a [`Gather`] and returns its output.
    pub fn gather(&mut self, input: Buffer) -> Buffer {
        let output = self.buffer(Rows::Picks, self.values[input.0].width);
        self.push(Op::Gather(Gather { input, output }));
        output
    }

    /// Ends the program with its one [`Select`].
    pub fn finish(mut self, logits: Buffer, vocab: usize) -> Result<Program, Error> {
        let selects = self.ops.iter().any(|op| matches!(op, Op::Select(_)));
        require!(Shape, !selects, "a selection is not the last op");
        self.push(Op::Select(Select { logits, vocab }));
        self.ops.iter().try_for_each(|op| op.check(Shapes(&self.values)))?;
        let buffers = self.assign_buffers()?;
        Ok(Program { buffers, ops: self.ops, vocab })
    }

    /// Renames values to buffers. Only equal shapes share, so each buffer keeps one row stride.
    fn assign_buffers(&mut self) -> Result<Vec<BufferShape>, Error> {
        let mut last_use = vec![0; self.values.len()];
        for (index, op) in self.ops.iter_mut().enumerate() {
            let (read, written) = op.buffers_mut();
            read.into_iter().chain(written).for_each(|value| last_use[value.0] = index);
        }

        let mut buffers = Vec::new();
        let mut free: HashMap<BufferShape, Vec<Buffer>> = HashMap::new();
        let mut assigned: Vec<Option<Buffer>> = vec![None; self.values.len()];
        for (index, op) in self.ops.iter_mut().enumerate() {
            let (read, written) = op.buffers_mut();
            if let Some(&&mut Buffer(value)) = written.as_ref() {
                let shape = self.values[value];
                assigned[value].get_or_insert_with(|| {
                    free.entry(shape).or_default().pop().unwrap_or_else(|| {
                        buffers.push(shape);
                        Buffer(buffers.len() - 1)
                    })
                });
            }
            for value in read.into_iter().chain(written) {
                let Some(buffer) = assigned[value.0] else {
                    return Err(Error::Shape(format!("op {index} reads what no op has written")));
                };
                let free = free.entry(self.values[value.0]).or_default();
                if last_use[value.0] == index && !free.contains(&buffer) {
                    free.push(buffer);
                }
                *value = buffer;
            }
        }
        Ok(buffers)
    }
}
