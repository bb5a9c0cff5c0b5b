//! Turns each op into allocations and launches.

mod attention;
mod delta_net;
mod experts;
mod linear;
mod multiply;
mod rows;

use ninfer_program::{Capacity, Op, Program};

use crate::plan::Plan;
use crate::tuning::Tuning;

pub(crate) fn plan(program: &Program, capacity: &Capacity, tuning: Tuning) -> Plan {
    let mut plan = Plan::new(program, capacity, tuning);
    for op in program.ops() {
        match op {
            Op::Embed(op) => rows::embed(&mut plan, op),
            Op::Linear(op) => linear::linear(&mut plan, op, program.shape(op.input).rows),
            Op::Attention(op) => attention::attention(&mut plan, op),
            Op::DeltaNet(op) => delta_net::delta_net(&mut plan, op),
            Op::Experts(op) => experts::experts(&mut plan, op),
            Op::Gather(op) => rows::gather(&mut plan, op),
            // The executor reads the logits.
            Op::Select(_) => {}
        }
    }
    plan
}
