//! A program of one Linear, many times over.

use anyhow::{Context, Result, bail};
use ninfer_program::{Builder, Epilogue, Linear, Op, Program, RmsNorm, Rows};
use ninfer_weights::{Format, Matrix};

/// Enough that a step's own cost is lost among them.
const OPS: usize = 200;
/// The ops take turns with this many bytes of weights, which no cache holds.
const BYTES: u64 = 300 << 20;
const VOCAB: usize = 256;

/// `spec` is as in `17408x5120,q4,swiglu`: rows by columns, the format, and `store`, `add` or
/// `swiglu`. All but `add` have a norm, as in a model. `27b,q4` is the four ops of a layer.
pub(crate) fn program(spec: &str) -> Result<Program> {
    if let Some(format) = spec.strip_prefix("27b,") {
        return layers(named(format)?);
    }
    let [rows, cols, format, finish] = spec.split(['x', ',']).collect::<Vec<_>>()[..] else {
        bail!("{spec} is not ROWSxCOLS,FORMAT,FINISH")
    };
    let (rows, cols): (usize, usize) = (rows.parse()?, cols.parse()?);
    let format = named(format)?;
    let (finish, count) = match finish {
        "store" => (Epilogue::Store, 1),
        "add" => (Epilogue::Add, 1),
        "swiglu" => (Epilogue::SwiGlu, 2),
        _ => bail!("{finish} is no way to finish"),
    };
    let bytes = (count * rows * format.row_bytes(cols)) as u64;
    println!("{OPS} ops of {bytes} bytes");
    let matrix = |seed| Matrix::random(format, rows, cols, seed, 0.02).with_narrow_inputs(true);
    let matrices: Vec<_> = (0..BYTES.div_ceil(bytes) * count as u64).map(matrix).collect();

    let mut builder = Builder::default();
    let input = builder.embed(Matrix::random(Format::Bf16, VOCAB, cols, 1, 1.0));
    let output = match finish {
        Epilogue::Add => builder.embed(Matrix::random(Format::Bf16, VOCAB, rows, 2, 1.0)),
        _ => builder.buffer(Rows::Tokens, rows),
    };
    let norm = RmsNorm { weight: vec![1.0; cols].into(), epsilon: 1e-6 };
    for matrices in matrices.chunks(count).cycle().take(OPS) {
        let (norm, matrices) = ((finish != Epilogue::Add).then(|| norm.clone()), matrices.to_vec());
        builder.push(Op::Linear(Linear {
            input,
            norm,
            matrices,
            bias: None,
            epilogue: finish,
            output,
        }));
    }
    let picked = builder.gather(output);
    Ok(builder.finish(picked, VOCAB.min(rows))?)
}

fn named(format: &str) -> Result<Format> {
    Format::ALL.into_iter().find(|known| known.name() == format).context("unknown format")
}

/// The projections of the 27B's delta-net layers, with nothing between them.
fn layers(format: Format) -> Result<Program> {
    const WIDTH: usize = 5120;
    let matrix =
        |format, rows, cols| Matrix::random(format, rows, cols, 0, 0.001).with_narrow_inputs(true);
    let mixer = vec![matrix(format, 16_384, WIDTH), matrix(Format::Bf16, 96, WIDTH)];
    let halves = vec![matrix(format, 17_408, WIDTH), matrix(format, 17_408, WIDTH)];
    let [out, down] = [6144, 17_408].map(|cols| vec![matrix(format, WIDTH, cols)]);
    let norm = Some(RmsNorm { weight: vec![1.0; WIDTH].into(), epsilon: 1e-6 });

    let mut builder = Builder::default();
    let [residual, mixed] = [WIDTH, 6144].map(|cols| builder.embed(matrix(format, VOCAB, cols)));
    let add = |input, matrices: &Vec<Matrix>| {
        let (matrices, finish) = (matrices.clone(), Epilogue::Add);
        Op::Linear(Linear {
            input,
            norm: None,
            matrices,
            bias: None,
            epilogue: finish,
            output: residual,
        })
    };
    for _ in 0..OPS / 4 {
        builder.project(residual, norm.clone(), mixer.clone(), Epilogue::Store);
        builder.push(add(mixed, &out));
        let gated = builder.project(residual, norm.clone(), halves.clone(), Epilogue::SwiGlu);
        builder.push(add(gated, &down));
    }
    let picked = builder.gather(residual);
    Ok(builder.finish(picked, VOCAB)?)
}
