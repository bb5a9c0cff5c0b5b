//! A second pass that recalls the first one's rows, and shares its weights and page numbers.

use ninfer_program::{
    Attention, AttentionMask, Axes, Buffer, Builder, Epilogue, Error, GatherRows, LoadEmbeds, Norm,
    Op, Rope, Rows,
};
use ninfer_weights::Format;

use crate::compare::noise;
use crate::data::Data;
use crate::script::Script;
use crate::{Case, Trial};

const WIDTH: usize = 64;

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("draft-pass/shared-head", || trial(false)),
        Case::new("draft-pass/own-head", || trial(true)),
    ]
}

fn trial(own_head: bool) -> Result<Trial, Error> {
    let (mut data, mut builder) = (Data::new(), Builder::default());
    let table = data.inputs(WIDTH, 1.0);
    let embed = |builder: &mut Builder| {
        let output = builder.embed(table.clone());
        builder.push(Op::LoadEmbeds(LoadEmbeds { start: 0, partial: true, output }));
        output
    };
    let hidden = builder.buffer(Rows::Tokens, WIDTH);

    let input = embed(&mut builder);
    let picked = layer(&mut data, &mut builder, input, hidden);
    let logits = builder.project(picked, None, vec![table.clone()], Epilogue::Store);
    let (vocab, head) =
        (table.rows(), if own_head { data.matrix(Format::Bf16, 50, WIDTH) } else { table.clone() });
    builder.begin_mtp_pass(logits, vocab, own_head.then(|| (100..150).collect()));

    let recalled = builder.gather_rows(hidden, GatherRows::PreviousHidden);
    let joined = builder.buffer(Rows::Tokens, 2 * WIDTH);
    for (start, input) in [(0, embed(&mut builder)), (WIDTH, recalled)] {
        let (norm, output) = (data.norm(WIDTH, 0.01), joined.columns(start));
        builder.push(Op::Norm(Norm { input, centred: false, norm, bias: None, output }));
    }
    let input = builder.project(
        joined,
        None,
        vec![data.matrix(Format::Bf16, WIDTH, 2 * WIDTH)],
        Epilogue::Store,
    );
    let picked = layer(&mut data, &mut builder, input, hidden);
    let (rows, logits) = (head.rows(), builder.project(picked, None, vec![head], Epilogue::Store));

    let mut script = Script::default()
        .picking(&[(0, 70, 0), (1, 5, 1)])
        .draft(&[[0, 0, 70, 0, 0], [1, 0, 5, 1, 70]])
        .draft(&[[1, 5, 1, 1, 74]]);
    // Steps that repeat, with other rows to recall.
    for round in 0..3 {
        let (first, second) = (70 + 2 * round, 5 + 4 * round);
        script = script
            .verify(&[(0, 1, 3, 1), (1, 1, 3, 3)])
            .draft(&[[0, first, 2, 1, 0], [1, second, 4, 1, 4]])
            .draft(&[[1, second + 4, 1, 1, 5], [0, first + 2, 1, 1, 1]])
            .draft(&[[0, first + 3, 1, 1, 1], [1, second + 5, 1, 1, 0]]);
    }
    let script = script.spill(0).step(&[(0, 1)]).draft(&[[0, 76, 1, 1, 0]]);
    Ok(Trial::new(builder.finish(logits, rows)?, script, noise::ATTENTION))
}

/// Adds attention to `residual`, leaves its norm in `hidden`, and returns the picked rows.
fn layer(data: &mut Data, builder: &mut Builder, residual: Buffer, hidden: Buffer) -> Buffer {
    let parts = builder.project(
        residual,
        None,
        vec![data.matrix(Format::Bf16, 3 * WIDTH, WIDTH)],
        Epilogue::Store,
    );
    let output = builder.buffer(Rows::Tokens, WIDTH);
    builder.push(Op::Attention(Attention {
        query: parts.columns(0),
        key: parts.columns(WIDTH),
        value: parts.columns(2 * WIDTH),
        gate: None,
        heads: 1,
        kv_heads: 1,
        head_dim: WIDTH,
        query_norm: None,
        key_norm: None,
        rope: Rope { frequencies: vec![0.3, 0.01].into(), axes: Axes::TIME, amplitude: 1.0 },
        mask: AttentionMask::Causal,
        output,
    }));
    builder.project_onto(output, data.matrix(Format::Bf16, WIDTH, WIDTH), residual);
    let (norm, output) = (data.norm(WIDTH, 0.01), hidden.columns(0));
    builder.push(Op::Norm(Norm { input: residual, centred: false, norm, bias: None, output }));
    builder.gather(hidden)
}
