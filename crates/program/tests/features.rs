//! What only some families ask of the ops: who sees what, whose cache is whose, where no cut may
//! fall, and what is refused.

use ninfer_program::{
    Attention, AttentionMask, Bounds, Buffer, Builder, Clamp, Epilogue, Error, ExpertBiases,
    Experts, GeGlu, Glu, InputEmbeds, KvDtype, KvSource, Mlp, Op, Program, QueryGrowth, Rescale,
    RmsNorm, Rope, Rows, SharedExpert, Span, Vector,
};
use ninfer_weights::{Format, Matrix};

const WIDTH: usize = 8;

fn matrix(rows: usize, cols: usize) -> Matrix {
    Matrix::random(Format::Bf16, rows, cols, 0, 1.0)
}

fn ones(count: usize) -> Vector {
    vec![1.0; count].into()
}

fn norm(width: usize) -> RmsNorm {
    RmsNorm { weight: ones(width), epsilon: 1e-6 }
}

/// The ops that `body` appends, between an embedding and its rows as logits.
fn program(body: impl FnOnce(&mut Builder, Buffer)) -> Result<Program, Error> {
    let mut builder = Builder::default();
    let residual = builder.embed(matrix(10, WIDTH));
    body(&mut builder, residual);
    let logits = builder.gather(residual);
    builder.finish(logits, WIDTH)
}

fn attention(builder: &mut Builder, input: Buffer) -> Attention {
    let output = builder.buffer(Rows::Tokens, WIDTH);
    Attention::new([input.columns(0); 3], 2, 2, WIDTH / 2, Rope::none(), output)
}

/// A layer of two ops.
fn layer(builder: &mut Builder, residual: Buffer, change: impl FnOnce(&mut Attention)) {
    let mut op = attention(builder, residual);
    change(&mut op);
    let output = op.output;
    builder.push(Op::Attention(op));
    builder.add_norm(output, norm(WIDTH), 1.0, residual);
}

/// A layer for each entry, which says how far back it borrows keys and values, if it does.
fn sharing(layers: &[Option<usize>]) -> Result<Program, Error> {
    program(|builder, residual| {
        for layers_back in layers {
            layer(builder, residual, |op| {
                op.kv = layers_back.map_or(op.kv, |layers_back| KvSource::Shared { layers_back });
            });
        }
    })
}

fn experts(change: impl FnOnce(&mut Experts)) -> Result<Program, Error> {
    program(|builder, residual| {
        let routed =
            Mlp { gate: matrix(12, WIDTH), up: matrix(12, WIDTH), down: matrix(3 * WIDTH, 4) };
        let mut op = Experts::new(residual, norm(WIDTH), matrix(3, WIDTH), 2, routed);
        change(&mut op);
        builder.push(Op::Experts(op));
    })
}

#[track_caller]
fn assert_refused(program: Result<Program, Error>, words: &str) {
    let message = program.expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn a_token_sees_its_window_and_the_rest_of_its_own_picture() {
    let mut builder = Builder::default();
    let input = builder.buffer(Rows::Tokens, WIDTH);
    let plain = attention(&mut builder, input);
    // Two pictures that touch, of three tokens and of two.
    let input_embeds =
        &[InputEmbeds { first: 1, values: &[0.0; 6] }, InputEmbeds { first: 4, values: &[0.0; 4] }];
    let span = Span { tokens: &[0; 7], start: 1, input_embeds, ..Span::default() };
    let seen = |op: &Attention| Vec::from_iter((0..7).map(|index| op.seen(&span, index, 2)));

    assert_eq!(seen(&plain), [0..2, 0..3, 0..4, 0..5, 0..6, 0..7, 0..8]);
    let windowed = Attention { mask: AttentionMask::Window(3), ..plain };
    assert_eq!(seen(&windowed), [0..2, 0..3, 1..4, 2..5, 3..6, 4..7, 5..8]);
    let with_pictures = Attention { bidirectional_embeds: true, ..windowed };
    assert_eq!(seen(&with_pictures), [0..2, 0..5, 1..5, 2..5, 3..7, 4..7, 5..8]);
}

#[test]
fn queries_grow_in_steps_from_the_first_period_on() {
    let growth = QueryGrowth { beta: 0.1, period: 16_384 };
    assert_eq!([growth.at(0), growth.at(16_383)], [1.0; 2]);
    assert!((growth.at(16_384) - 1.069_314_7).abs() < 1e-6);
    assert!((growth.at(262_143) - 1.277_258_9).abs() < 1e-6);
}

#[test]
fn a_layer_that_shares_keys_and_values_has_no_cache_and_stays_with_its_lender() {
    let whole = sharing(&[None, None, None, Some(2), None]).unwrap();
    assert_eq!([1, 3, 5, 7, 9].map(|index| whole.cache_owner(index)), [1, 3, 5, 3, 9]);
    assert_eq!(whole.kv_token_bytes(KvDtype::Bf16), 4 * 4 * WIDTH as u64);
    assert_eq!(whole.cuts(), [3, 9, 11]);
    let middle = &whole.stages(&whole.cuts())[1];
    assert_eq!([1, 3, 5].map(|index| middle.cache_owner(index)), [1, 3, 1]);
}

#[test]
fn no_cut_falls_where_per_layer_inputs_are_still_needed() {
    let whole = program(|builder, residual| {
        let inputs = builder.embed(matrix(10, 3 * WIDTH));
        for index in 0..3 {
            layer(builder, residual, |_| {});
            let gate = builder.project(residual, None, vec![matrix(WIDTH, WIDTH)], Epilogue::Store);
            let output = builder.buffer(Rows::Tokens, WIDTH);
            let up = inputs.columns(index * WIDTH);
            builder.push(Op::GeGlu(GeGlu { gate: gate.columns(0), up, output }));
            builder.add_norm(output, norm(WIDTH), 1.0, residual);
        }
    });
    let whole = whole.unwrap();
    let before: Vec<_> = whole.cuts().iter().map(|&cut| whole.ops()[cut].name()).collect();
    assert_eq!(before, ["Gather"]);
}

#[test]
fn only_what_an_earlier_like_layer_keeps_can_be_shared() {
    assert_refused(sharing(&[None, Some(2)]), "of no layer");
    assert_refused(sharing(&[None, Some(0)]), "not kept");
    assert_refused(sharing(&[None, Some(1), Some(1)]), "not kept");
    let second = |change: fn(&mut Attention)| {
        program(|builder, residual| {
            layer(builder, residual, |_| {});
            layer(builder, residual, |op| {
                op.kv = KvSource::Shared { layers_back: 1 };
                change(op);
            });
        })
    };
    assert_refused(second(|op| op.kv_heads = 1), "differ in shape or mask");
    assert_refused(second(|op| op.mask = AttentionMask::Window(4)), "differ in shape or mask");
    assert_refused(second(|op| op.key_norm = Some(norm(4))), "have no norms");
}

#[test]
fn values_that_a_kernel_could_not_take_are_refused() {
    let attention =
        |change: fn(&mut Attention)| program(|builder, residual| layer(builder, residual, change));
    assert_refused(attention(|op| op.mask = AttentionMask::Window(0)), "window is empty");
    assert_refused(attention(|op| op.scale = f32::NAN), "scale is NaN");
    assert_refused(attention(|op| op.sinks = Some(ones(3))), "3 values, not 2");
    assert_refused(attention(|op| op.value_norm = Some(norm(WIDTH))), "8 values, not 4");
    let never = |op: &mut Attention| op.query_growth = Some(QueryGrowth { beta: 0.1, period: 0 });
    assert_refused(attention(never), "cannot grow");

    assert_refused(experts(|op| op.router_bias = Some(ones(4))), "4 values, not 3");
    assert_refused(experts(|op| op.expert_scales = Some(ones(2))), "2 values, not 3");
    assert_refused(experts(|op| op.router_norm_weight = Some(ones(3))), "3 values, not 8");
    assert_refused(experts(|op| op.output = Some(op.residual)), "over their input");
    let biases = ExpertBiases { gate: ones(12), up: ones(12), down: ones(WIDTH) };
    assert_refused(experts(|op| op.biases = Some(biases)), "8 values, not 24");
    let activation = Glu::ClampedSwiGlu { alpha: 1.702, limit: f32::NAN };
    assert_refused(experts(|op| op.activation = activation), "is no activation");
    let mlp = Mlp { gate: matrix(4, WIDTH), up: matrix(4, WIDTH), down: matrix(WIDTH, 4) };
    let unlike = experts(|op| {
        op.shared = Some(SharedExpert { score: matrix(1, WIDTH), mlp });
        op.activation = Glu::GeGlu;
    });
    assert_refused(unlike, "only plain experts");

    assert_refused(program(|builder, x| builder.soft_cap(x, 0.0)), "soft cap is 0");
    let bounds = Bounds::Hard { low: ones(WIDTH), high: vec![f32::NAN; WIDTH].into() };
    let crossed = program(|builder, buffer| builder.push(Op::Clamp(Clamp { buffer, bounds })));
    assert_refused(crossed, "not below its upper one");
    for part in [0, 3] {
        let add_norm = program(|builder, residual| {
            let input = builder.scale(residual, 2.0);
            builder.add_norm(input, norm(part), 1.0, residual);
        });
        assert_refused(add_norm, "is not parts of");
        let rescale = program(|builder, input| {
            let output = builder.buffer(Rows::Tokens, part);
            builder.push(Op::Rescale(Rescale { input, weight: ones(part), bias: None, output }));
        });
        assert_refused(rescale, "is not parts of");
    }
}
