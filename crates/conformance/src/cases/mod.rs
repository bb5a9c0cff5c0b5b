//! The cases, a file per op.

mod attention;
mod delta_net;
mod experts;
mod linear;
mod select;

use ninfer_program::{KvDtype, Program};
use ninfer_weights::{Format, Scaling};

use crate::compare::noise;
use crate::script::Script;
use crate::{Case, Trial};

pub(crate) fn all() -> Vec<Case> {
    let ops = [select::cases, linear::cases, attention::cases, delta_net::cases, experts::cases];
    ops.into_iter().flat_map(|cases| cases()).collect()
}

impl Trial {
    fn new(program: Program, script: Script, noise: f32) -> Self {
        Self { program, kv: KvDtype::Bf16, script, noise }
    }
}

/// Inputs may be narrowed to 8 bits only for quantised weights.
fn product_noise(formats: &[Format]) -> f32 {
    let quantised = formats.iter().any(|format| format.scaling() != Scaling::None);
    if quantised { noise::INT8 } else { noise::BF16 }
}

/// Steps that take a stateful op through whole and partial pages and chunks, mixed prefill and
/// decode, a snapshot, and a restart over stale bytes.
fn sequences() -> Script {
    Script::default()
        .step(&[(0, 1)])
        .decode(1, 3)
        .step(&[(1, 128)])
        .fork(1, 2)
        .step(&[(0, 59), (1, 1), (2, 67), (3, 2)])
        .decode(4, 3)
        .picking(&[(3, 70, 0)])
        .picking(&[(3, 4, 4), (0, 131, 1), (4, 1, 1)])
        .restart(0)
        .restart(3)
        .step(&[(0, 3), (1, 1)])
        .decode(9, 2)
        .decode(1, 2)
}
