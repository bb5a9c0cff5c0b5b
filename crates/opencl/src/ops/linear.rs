//! `Linear`.

use ninfer_program::{Linear, Rows};

use super::gemm::{GemmOp, GemmRows};
use super::rows::normalise;
use crate::plan::DevicePlan;

pub(super) fn linear(plan: &mut DevicePlan, op: &Linear, rows: Rows) {
    let mut input = plan.buffer(op.input);
    if let Some(norm) = &op.norm {
        input = normalise(plan, input, rows, norm);
    }
    let gemm = GemmOp {
        input,
        matrices: &op.matrices,
        bias: op.bias.as_deref(),
        epilogue: op.epilogue,
        output: plan.buffer(op.output),
    };
    gemm.plan(plan, GemmRows::Dense(rows));
}
