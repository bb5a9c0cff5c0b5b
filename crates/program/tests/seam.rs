//! The checks that let back ends index without checks of their own, and the byte counts.

use ninfer_program::{
    Attention, Builder, Capacity, Finish, KvDtype, Op, Pick, Program, Rope, Rows, Span, StepRules,
};
use ninfer_weights::{Format, Matrix};

fn matrix(rows: usize, cols: usize) -> Matrix {
    Matrix::random(Format::Bf16, rows, cols, 0, 1.0)
}

/// Layers of two query heads and one KV head of 32, between a tied table of 100 rows and 90 tokens.
fn program(layers: usize, kv_heads: usize) -> Result<Program, ninfer_program::Error> {
    let (mut builder, table) = (Builder::default(), matrix(100, 64));
    let residual = builder.embed(table.clone());
    for _ in 0..layers {
        let qkv = builder.project(residual, None, vec![matrix(128, 64)], Finish::Store);
        let output = builder.buffer(Rows::Tokens, 64);
        builder.push(Op::Attention(Attention {
            query: qkv.columns(0),
            key: qkv.columns(64),
            value: qkv.columns(96),
            gate: None,
            heads: 2,
            kv_heads,
            head_dim: 32,
            query_norm: None,
            key_norm: None,
            rope: Rope { frequencies: vec![1.0; 16].into(), spatial_pairs: [0; 2], amplitude: 1.0 },
            output,
        }));
        builder.project_onto(output, matrix(64, 64), residual);
    }
    let picked = builder.gather(residual);
    let logits = builder.project(picked, None, vec![table], Finish::Store);
    builder.finish(logits, 90)
}

#[test]
fn layers_share_buffers_but_never_the_live_residual() {
    let program = program(7, 1).unwrap();
    let widths: Vec<_> = program.buffers().iter().map(|shape| shape.width).collect();
    assert_eq!(widths, [64, 128, 64, 64, 100]);
}

#[test]
fn a_tied_table_is_stored_and_read_once() {
    let program = program(3, 1).unwrap();
    let bytes = 2 * (100 * 64 + 3 * (128 + 64) * 64);
    assert_eq!((program.weight_bytes(), program.decode_weight_bytes(1)), (bytes, bytes));
    let per_token = KvDtype::ALL.map(|kv| program.kv_token_bytes(kv) / 3);
    assert_eq!(per_token, [128, 68, 68, 36, 52]);
}

#[test]
fn shapes_that_disagree_are_refused() {
    assert!(program(1, 0).unwrap_err().to_string().contains("cannot share 0 KV heads"));
    assert!(program(1, 2).unwrap_err().to_string().contains("128 wide, not 160"));
    let mut builder = Builder::default();
    let unwritten = builder.buffer(Rows::Picks, 8);
    assert!(builder.finish(unwritten, 8).unwrap_err().to_string().contains("no op has written"));
}

#[test]
fn steps_that_would_index_out_of_range_or_race_are_refused() {
    let kv = KvDtype::Bf16;
    let capacity = Capacity { tokens: 4, spans: 2, picks: 1, context: 128, pages: 3, slots: 2, kv };
    let rules = StepRules::new(&program(1, 1).unwrap(), &capacity);
    let good = Span { tokens: &[99], start: 64, pages: &[0, 1], ..Span::default() };
    let other = Span { pages: &[0, 2], slot: 1, ..good };
    rules.check(&[good, other]).unwrap();

    let none = Pick::default();
    let (far, wide) = ([Pick { target: Some(90), ..none }], [Pick { top: 65, ..none }]);
    let unsorted = [Pick { adjustments: &[(2, 1.0), (2, 1.0)], ..none }];
    for (spans, reason) in [
        (vec![], "no spans"),
        (vec![Span { tokens: &[0; 5], ..good }], "5 tokens"),
        (vec![Span { tokens: &[100], ..good }], "100 embeddings"),
        (vec![Span { start: usize::MAX, ..good }], "ends past 128"),
        (vec![Span { pages: &[0], ..good }], "too few pages"),
        (vec![Span { pages: &[0, 3], ..good }], "past the pool"),
        (vec![Span { slot: 2, ..good }], "slot 2 of 2"),
        (vec![Span { coordinates: Some(&[]), ..good }], "coordinates"),
        (vec![Span { picks: &far, ..good }], "past the vocabulary"),
        (vec![Span { picks: &wide, ..good }], "top 65"),
        (vec![Span { picks: &unsorted, ..good }], "rising order"),
        (vec![good, Span { slot: 0, ..other }], "two spans use slot 0"),
        (vec![good, Span { pages: &[0, 1], ..other }], "also used elsewhere"),
        (vec![good, Span { pages: &[1, 2], ..other }], "also used elsewhere"),
    ] {
        let refusal = rules.check(&spans).unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal:?} lacks {reason:?}");
    }
}
