//! The cases, a file per op.

mod attention;
mod delta_net;
mod draft_pass;
mod experts;
mod linear;
mod narrow;
mod rows;
mod select;

use ninfer_program::{KvDtype, Program};
use ninfer_weights::{Format, Scaling};

use crate::compare::noise;
use crate::script::Script;
use crate::{Case, Trial};

pub(crate) fn all() -> Vec<Case> {
    let ops = [
        select::cases,
        rows::cases,
        linear::cases,
        narrow::cases,
        attention::cases,
        delta_net::cases,
        experts::cases,
        draft_pass::cases,
    ];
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

/// Steps that keep none, some and all of their drafts: across a page's end, beside and before a
/// prompt, into a snapshot, and through the host.
fn drafts() -> Script {
    Script::default()
        .verify(&[(0, 1, 3, 2)])
        .verify(&[(0, 1, 3, 0)])
        .verify(&[(0, 1, 3, 3)])
        .verify(&[(0, 1, 1, 1), (1, 59, 0, 0)])
        .verify(&[(1, 1, 15, 4), (0, 1, 0, 0)])
        .fork(1, 2)
        .verify(&[(2, 1, 2, 1), (1, 70, 0, 0), (0, 2, 7, 5), (3, 1, 4, 4)])
        .spill(0)
        .verify(&[(0, 1, 3, 1), (1, 1, 3, 3), (2, 1, 3, 0), (3, 80, 3, 2)])
        .spill(3)
        .restart(0)
        .decode(4, 2)
}
