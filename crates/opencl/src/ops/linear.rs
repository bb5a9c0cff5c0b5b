//! `Linear`.

use ninfer_program::{Linear, Rows};

use super::multiply::{Products, Work};
use super::rows::normalise;
use crate::plan::Plan;

pub(super) fn linear(plan: &mut Plan, op: &Linear, rows: Rows) {
    let input = plan.buffer(op.input);
    let input = op.norm.as_ref().map_or(input, |norm| normalise(plan, input, rows, norm));
    let products = Products::new(input, &op.matrices, op.epilogue, plan.buffer(op.output));
    Products { bias: op.bias.as_deref(), ..products }.plan(plan, Work::Dense(rows));
}
