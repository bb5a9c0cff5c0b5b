//! A program of one Linear, many times over.

use anyhow::{Result, bail};
use ninfer_program::{Builder, Epilogue, Linear, Op, Program, RmsNorm, Rows};
use ninfer_weights::{Format, Matrix};

/// Enough that a step's own cost is lost among them.
const OPS: usize = 200;
/// The ops take turns with this many bytes of weights, which no cache holds.
const BYTES: u64 = 300 << 20;
const VOCAB: usize = 256;

/// One op of `rows` by `cols`, with a `store`, `add` or `swiglu` epilogue. All but `add` have a norm,
/// as in a model.
pub(crate) fn program(rows: usize, cols: usize, format: Format, epilogue: &str) -> Result<Program> {
    let epilogue = match epilogue {
        "store" => Epilogue::Store,
        "add" => Epilogue::Add,
        "swiglu" => Epilogue::SwiGlu,
        _ => bail!("{epilogue} is not an epilogue"),
    };
    let count = if epilogue == Epilogue::SwiGlu { 2 } else { 1 };
    let bytes = (count * rows * format.row_bytes(cols)) as u64;
    println!("{OPS} ops of {bytes} bytes");
    let matrix = |seed| Matrix::random(format, rows, cols, seed, 0.02).with_narrow_inputs(true);
    let matrices: Vec<_> = (0..BYTES.div_ceil(bytes) * count as u64).map(matrix).collect();

    let mut builder = Builder::default();
    let input = builder.embed(Matrix::random(Format::Bf16, VOCAB, cols, 1, 1.0));
    let output = match epilogue {
        Epilogue::Add => builder.embed(Matrix::random(Format::Bf16, VOCAB, rows, 2, 1.0)),
        _ => builder.buffer(Rows::Tokens, rows),
    };
    let norm = RmsNorm { weight: vec![1.0; cols].into(), epsilon: 1e-6 };
    for matrices in matrices.chunks(count).cycle().take(OPS) {
        let norm = (epilogue != Epilogue::Add).then(|| norm.clone());
        let matrices = matrices.to_vec();
        builder.push(Op::Linear(Linear { input, norm, matrices, bias: None, epilogue, output }));
    }
    let gathered = builder.gather(output);
    Ok(builder.finish(gathered, VOCAB.min(rows))?)
}

/// The projections of the 27B's delta-net layers, with nothing between them.
pub(crate) fn layers(format: Format) -> Result<Program> {
    const WIDTH: usize = 5120;
    let matrix =
        |format, rows, cols| Matrix::random(format, rows, cols, 0, 0.001).with_narrow_inputs(true);
    let mixer = vec![matrix(format, 16_384, WIDTH), matrix(Format::Bf16, 96, WIDTH)];
    let gate_up = vec![matrix(format, 17_408, WIDTH), matrix(format, 17_408, WIDTH)];
    let out = matrix(format, WIDTH, 6144);
    let down = matrix(format, WIDTH, 17_408);
    let norm = Some(RmsNorm { weight: vec![1.0; WIDTH].into(), epsilon: 1e-6 });

    let mut builder = Builder::default();
    let residual = builder.embed(matrix(format, VOCAB, WIDTH));
    let mixed = builder.embed(matrix(format, VOCAB, 6144));
    let add = |input, matrix: &Matrix| {
        Op::Linear(Linear {
            input,
            norm: None,
            matrices: vec![matrix.clone()],
            bias: None,
            epilogue: Epilogue::Add,
            output: residual,
        })
    };
    for _ in 0..OPS / 4 {
        builder.project(residual, norm.clone(), mixer.clone(), Epilogue::Store);
        builder.push(add(mixed, &out));
        let gated = builder.project(residual, norm.clone(), gate_up.clone(), Epilogue::SwiGlu);
        builder.push(add(gated, &down));
    }
    let gathered = builder.gather(residual);
    Ok(builder.finish(gathered, VOCAB)?)
}
