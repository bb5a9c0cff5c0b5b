//! The mixture of experts.

use ninfer_program::{Experts, Mlp};

use crate::linear::WeightRows;
use crate::math::{RowList, add_scaled, normalise, sigmoid, softmax, swiglu};
use crate::select::best;

pub(crate) fn experts(op: &Experts, weights: &WeightRows, buffers: &[RowList]) -> RowList {
    let mut outputs = buffers[op.residual.index()].clone();
    let inputs: RowList = outputs.iter().map(|row| normalise(row, Some(&op.norm))).collect();

    // Each expert's rows and their routing weights, so that its weights are decoded once per step.
    let mut routed = vec![Vec::new(); op.count()];
    for (row, logits) in weights.multiply(&op.router, 0..op.count(), &inputs).iter().enumerate() {
        let chosen = best(logits, op.top_k);
        let routing_weights =
            softmax(&chosen.iter().map(|expert| expert.logit).collect::<Vec<_>>());
        for (expert, routing_weight) in chosen.iter().zip(routing_weights) {
            routed[expert.token as usize].push((row, routing_weight));
        }
    }
    for (expert, rows) in routed.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
        let inputs = rows.iter().map(|&(row, _)| inputs[row].clone()).collect();
        for (&(row, routing_weight), result) in
            rows.iter().zip(mlp(&op.routed, expert, weights, &inputs))
        {
            add_scaled(&mut outputs[row], routing_weight, &result);
        }
    }

    if let Some(shared) = &op.shared {
        let scores = weights.multiply(&shared.score, 0..1, &inputs);
        let results = mlp(&shared.mlp, 0, weights, &inputs);
        for ((output, score), result) in outputs.iter_mut().zip(scores).zip(results) {
            add_scaled(output, sigmoid(score[0]), &result);
        }
    }
    outputs
}

fn mlp(mlp: &Mlp, expert: usize, weights: &WeightRows, inputs: &RowList) -> RowList {
    let rows = |count: usize| expert * count..(expert + 1) * count;
    let gates = weights.multiply(&mlp.gate, rows(mlp.width()), inputs);
    let ups = weights.multiply(&mlp.up, rows(mlp.width()), inputs);
    let inner = gates.iter().zip(&ups).map(|(gate, up)| swiglu(gate, up)).collect();
    weights.multiply(&mlp.down, rows(mlp.gate.cols()), &inner)
}
