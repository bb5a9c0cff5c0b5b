//! `Norm` and `AddNorm`.

use ninfer_program::{AddNorm, Branches, Norm, Rows};

use crate::Kernel;
use crate::launch::ByValue;
use crate::plan::DevicePlan;

pub(super) fn norm(plan: &mut DevicePlan<'_>, op: &Norm, rows: Rows) {
    let norm = plan.kernel(Kernel::Norm);
    let input = plan.buffer(op.input);
    let (output, output_columns) = plan.columns(op.output);
    let weight = plan.floats(&op.norm.weight);
    let bias = op.bias.as_ref().map(|bias| plan.floats(bias));
    let centred = usize::from(op.centred);
    let epsilon = op.norm.epsilon;
    plan.each_step(move |launcher, step| {
        launcher.launch(
            norm,
            [step.rows(rows), 1, 1],
            &[
                &input.memory,
                &input.stride(),
                &input.width,
                &centred,
                &weight,
                &bias,
                &epsilon,
                &output,
                &ByValue(output_columns),
            ],
        )
    });
}

pub(super) fn add_norm(plan: &mut DevicePlan<'_>, op: &AddNorm) {
    let add_norm = plan.kernel(Kernel::AddNorm);
    let residual = plan.buffer(op.residual);
    // The op's own norm, and then each branch's.
    let (first, second, norms) = match &op.branches {
        Branches::One(input) => (*input, None, vec![&op.norm]),
        Branches::Two([(first, first_norm), (second, second_norm)]) => {
            (*first, Some(*second), vec![&op.norm, first_norm, second_norm])
        }
    };
    let first = plan.buffer(first).memory;
    let second = second.map(|second| plan.buffer(second).memory);
    let weights = Vec::from_iter(norms.iter().flat_map(|norm| norm.weight.iter().copied()));
    let weights = plan.floats(&weights);
    let epsilons = [0, 1, 2].map(|index| norms.get(index).map_or(0.0, |norm| norm.epsilon));
    let width = op.norm.weight.len();
    let scale = op.scale;
    plan.each_step(move |launcher, step| {
        launcher.launch(
            add_norm,
            [step.tokens, residual.width / width, 1],
            &[
                &first,
                &second,
                &weights,
                &epsilons[0],
                &epsilons[1],
                &epsilons[2],
                &width,
                &residual.stride(),
                &scale,
                &residual.memory,
            ],
        )
    });
}
