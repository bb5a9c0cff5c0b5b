//! `Linear`.

use ninfer_program::{Linear, Rows};

use super::gemm::{GemmOp, GemmRows};
use super::prepare::prepare;
use crate::plan::DevicePlan;

pub(super) fn linear(plan: &mut DevicePlan<'_>, op: &Linear, rows: Rows) {
    let gemm = GemmOp {
        matrices: &op.matrices,
        bias: op.bias.as_deref(),
        epilogue: op.epilogue.into(),
        output: plan.buffer(op.output),
    };
    let gemm = gemm.plan(plan, GemmRows::Dense(rows));
    let input = prepare(plan, plan.buffer(op.input), op.norm.as_ref(), &[&gemm]);
    gemm.enqueue(plan, input);
}
