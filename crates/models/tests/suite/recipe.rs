//! The formats that `--quantize` gives.

use std::collections::BTreeMap;

use ninfer_program::{Op, Program};
use ninfer_weights::Format::{self, *};

use crate::program;

fn formats(op: &Op) -> Vec<Format> {
    op.matrices().into_iter().map(|matrix| matrix.format()).collect()
}

fn bits_per_weight(program: &Program) -> f64 {
    let weights: usize = program.matrices().iter().map(|it| it.rows() * it.cols()).sum();
    8.0 * program.weight_bytes() as f64 / weights as f64
}

#[test]
fn q4_widens_attention_inputs_and_the_outermost_layers() {
    let program = program("synthetic:qwen3.6-27b", Some(Q4));
    let [embedding, layers @ .., _, head, _] = program.ops() else { panic!("too few ops") };
    assert_eq!([embedding, head].map(formats), [[Q5], [Q6]]);
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (index, ops) in layers.chunks(5).enumerate() {
        let names = ops.iter().flat_map(formats).map(Format::name);
        alike.entry(names.collect::<Vec<_>>().join(" ")).or_default().push(index);
    }
    let between = |is_attention| (1..62).filter(|it| (it % 4 == 3) == is_attention).collect();
    // The mixer's inputs and its output; then gate, up and down.
    let expected = [
        ("q4 q4 q4 q4 bf16 bf16 q4 q4 q4 q5", vec![0]),
        ("q4 q4 q4 q4 bf16 bf16 q4 q4 q4 q4", between(false)),
        ("q5 q5 q5 q5 q4 q4 q4 q4", between(true)),
        ("q4 q4 q4 q4 bf16 bf16 q4 q5 q5 q5", vec![62]),
        ("q5 q5 q5 q5 q4 q5 q5 q5", vec![63]),
    ];
    assert_eq!(alike, expected.map(|(names, layers)| (names.to_owned(), layers)).into());
}

#[test]
fn q4_stays_within_the_bits_of_ggufs_q4() {
    for name in ["synthetic:qwen3.6-27b", "synthetic:qwen3.6-35b-a3b"] {
        let bits = bits_per_weight(&program(name, Some(Q4)));
        assert!((4.25..4.5).contains(&bits), "{name}: {bits}");
    }
}

#[test]
fn q4_keeps_routers_whole_and_a_tied_head_at_six_bits() {
    let program = program("synthetic:small-moe", Some(Q4));
    assert_eq!(formats(&program.ops()[0]), [Q6]);
    assert_eq!(formats(&program.ops()[4]), [Bf16, Q4, Q4, Q4, Bf16, Q4, Q4, Q4]);
}
