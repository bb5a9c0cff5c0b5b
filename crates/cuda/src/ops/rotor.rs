//! A head's norm and rotation, as the table that kernels/cuda/attention/rotor.cuh reads.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Attention, RmsNorm};

/// One value of a head becomes `own * value * cos + other * values[partner] * sin`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Turn {
    own: f32,
    other: f32,
    frequency: f32,
    partner: u16,
    axis: u16,
}

/// `width` turns for queries, then for keys, then for values.
pub(super) fn turns(op: &Attention, width: usize) -> Vec<Turn> {
    let role = |norm: Option<&RmsNorm>, pairs: usize, scale: f32| {
        let weight = |index: usize| scale * norm.map_or(1.0, |norm| norm.weight[index]);
        let turn = |index: usize| {
            if index >= 2 * pairs {
                return Turn { own: weight(index), ..Turn::default() };
            }
            let (partner, sign) =
                if index < pairs { (index + pairs, -1.0) } else { (index - pairs, 1.0) };
            Turn {
                own: op.rope.amplitude * weight(index),
                other: sign * op.rope.amplitude * weight(partner),
                frequency: op.rope.frequencies[index % pairs],
                partner: partner as u16,
                axis: op.rope.axis(index % pairs) as u16,
            }
        };
        let mut turns: Vec<_> = (0..op.head_dim).map(turn).collect();
        turns.resize(width, Turn::default());
        turns
    };
    // The kernels' softmax is in powers of two.
    let query_scale = std::f32::consts::LOG2_E / (op.head_dim as f32).sqrt();
    let pairs = op.rope.frequencies.len();
    [
        role(op.query_norm.as_ref(), pairs, query_scale),
        role(op.key_norm.as_ref(), pairs, 1.0),
        role(None, 0, 1.0),
    ]
    .concat()
}

/// A negative epsilon stands for no norm.
pub(super) fn epsilon(norm: Option<&RmsNorm>) -> f32 {
    norm.map_or(-1.0, |norm| norm.epsilon)
}
