//! A program of one Linear, many times over.

use anyhow::{Context, Result, bail};
use ninfer_program::{Builder, Finish, Linear, Op, Program, RmsNorm, Rows};
use ninfer_weights::{Format, Matrix};

/// Enough that a step's own cost is lost among them.
const OPS: usize = 200;
/// The ops take turns with this many bytes of weights, which no cache holds.
const BYTES: u64 = 300 << 20;
const VOCAB: usize = 256;

/// `spec` is as in `17408x5120,q4,swiglu`: rows by columns, the format, and `store`, `add` or
/// `swiglu`. All but `add` have a norm, as in a model.
pub(crate) fn program(spec: &str) -> Result<Program> {
    let [rows, cols, format, finish] = spec.split(['x', ',']).collect::<Vec<_>>()[..] else {
        bail!("{spec} is not ROWSxCOLS,FORMAT,FINISH")
    };
    let (rows, cols): (usize, usize) = (rows.parse()?, cols.parse()?);
    let format = Format::ALL.into_iter().find(|known| known.name() == format);
    let format = format.context("unknown format")?;
    let (finish, count) = match finish {
        "store" => (Finish::Store, 1),
        "add" => (Finish::Add, 1),
        "swiglu" => (Finish::SwiGlu, 2),
        _ => bail!("{finish} is no way to finish"),
    };
    let bytes = (count * rows * format.row_bytes(cols)) as u64;
    println!("{OPS} ops of {bytes} bytes");
    let matrix = |seed| Matrix::random(format, rows, cols, seed, 0.02);
    let matrices: Vec<_> = (0..BYTES.div_ceil(bytes) * count as u64).map(matrix).collect();

    let mut builder = Builder::default();
    let input = builder.embed(Matrix::random(Format::Bf16, VOCAB, cols, 1, 1.0));
    let output = match finish {
        Finish::Add => builder.embed(Matrix::random(Format::Bf16, VOCAB, rows, 2, 1.0)),
        Finish::Store | Finish::SwiGlu => builder.buffer(Rows::Tokens, rows),
    };
    let norm = RmsNorm { weight: vec![1.0; cols].into(), epsilon: 1e-6 };
    for matrices in matrices.chunks(count).cycle().take(OPS) {
        let (norm, matrices) = ((finish != Finish::Add).then(|| norm.clone()), matrices.to_vec());
        builder.push(Op::Linear(Linear { input, norm, matrices, bias: None, finish, output }));
    }
    let picked = builder.gather(output);
    Ok(builder.finish(picked, VOCAB.min(rows))?)
}
