//! Turns each op into allocations and launches.

mod attention;
mod delta_net;
mod experts;
mod linear;
mod multiply;
mod rows;
mod select;

use ninfer_program::{Capacity, Op, Pass, Program};

use crate::plan::Plan;
use crate::tuning::Tuning;

pub(crate) fn plan(program: &Program, capacity: &Capacity, tuning: Tuning) -> Plan {
    let mut plan = Plan::new(program, capacity, tuning);
    for (index, op) in program.ops().iter().enumerate() {
        match op {
            Op::Embed(op) => rows::embed(&mut plan, op),
            Op::Linear(op) => linear::linear(&mut plan, op, program.shape(op.input).rows),
            Op::Attention(op) => attention::attention(&mut plan, op, program.cache_owner(index)),
            Op::DeltaNet(op) => delta_net::delta_net(&mut plan, op),
            Op::Experts(op) => experts::experts(&mut plan, op),
            Op::LoadEmbeds(op) => rows::feed(&mut plan, op, program.input_embeds_width()),
            Op::Norm(op) => rows::norm(&mut plan, op, program.shape(op.input).rows),
            Op::Gather(op) => rows::gather(&mut plan, op),
            Op::Select(op) => select::select(&mut plan, op),
        }
        if index + 1 == program.pass(Pass::Main).end {
            plan.draft_stage = plan.stages.len();
        }
    }
    plan
}
