//! `Embed` and `Linear`, in every format.

use ninfer_program::{Builder, Epilogue, Error, Linear, Op, Rows};
use ninfer_weights::{Format, Matrix};

use super::product_noise;
use crate::compare::noise;
use crate::data::{Data, INPUT_ROWS, expose};
use crate::script::Script;
use crate::{Case, Trial};

/// One `Linear` and the row counts to run it with.
#[derive(Clone)]
struct Shape {
    /// Each matrix's format and rows.
    matrices: Vec<(Format, usize)>,
    cols: usize,
    norm: bool,
    bias: bool,
    finish: Epilogue,
    lengths: &'static [usize],
}

const EVERY_TILE: &[usize] = &[1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 65, 131];
const FEW: &[usize] = &[1, 7, 30, 261];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let mut shapes = Vec::new();
    for format in Format::ALL {
        cases.push(Case::new(format!("embed/{format}"), move || tied(format)));
        cases.push(Case::new(format!("linear/{format}/each-weight"), move || each_weight(format)));
        let plain = Shape::plain(&[(format, 77)], 331);
        let aligned = Shape::plain(&[(format, 128), (format, 64)], 512);
        let gated = Shape::plain(&[(format, 136); 2], 576);
        let added = Shape { finish: Epilogue::Add, ..Shape::plain(&[(format, 200)], 1088) };
        shapes.extend([
            (format!("{format}/ragged"), Shape { bias: true, lengths: EVERY_TILE, ..plain }),
            (format!("{format}/normed"), Shape { norm: true, ..aligned }),
            (format!("{format}/swiglu"), Shape { norm: true, finish: Epilogue::SwiGlu, ..gated }),
            (format!("{format}/add"), added),
        ]);
    }

    use Format::{Bf16, F32, Fp8, Nvfp4, Q4, Q4K, Q5, Q6K, Q8};
    let mixed =
        Shape::plain(&[(Q4, 130), (Q5, 33), (Bf16, 3), (F32, 1), (Q6K, 48), (Fp8, 17)], 320);
    let gated =
        |gate, up| Shape { finish: Epilogue::SwiGlu, ..Shape::plain(&[(gate, 45), (up, 45)], 203) };
    let deep = |format| Shape { finish: Epilogue::Add, ..Shape::plain(&[(format, 150)], 17_408) };
    shapes.extend(
        [
            ("mixed/store", Shape { norm: true, bias: true, lengths: EVERY_TILE, ..mixed.clone() }),
            ("mixed/add", Shape { bias: true, finish: Epilogue::Add, ..mixed }),
            ("mixed/swiglu", Shape { bias: true, ..gated(Q4K, Q8) }),
            (
                "q4/ragged-swiglu",
                Shape { norm: true, bias: true, lengths: EVERY_TILE, ..gated(Q4, Q4) },
            ),
            ("q4/narrow", Shape { norm: true, ..Shape::plain(&[(Q4, 40)], 5) }),
            ("q4/deep", Shape { lengths: &[1, 8, 32, 70], ..deep(Q4) }),
            ("bf16/deep", Shape { lengths: &[1, 8, 32, 70], ..deep(Bf16) }),
            (
                "q4/tall",
                Shape {
                    norm: true,
                    lengths: &[1, 8, 32, 70],
                    ..Shape::plain(&[(Q4, 20_011)], 256)
                },
            ),
            ("q4/long", Shape { norm: true, lengths: &[1100], ..Shape::plain(&[(Q4, 400)], 640) }),
            ("nvfp4/wide", Shape { norm: true, ..Shape::plain(&[(Nvfp4, 272)], 5120) }),
        ]
        .map(|(name, shape)| (name.to_owned(), shape)),
    );

    for (name, finish) in [("gelu", Epilogue::Gelu), ("gelu-tanh", Epilogue::GeluTanh)] {
        let activated =
            |matrices, cols| Shape { bias: true, finish, ..Shape::plain(matrices, cols) };
        shapes.push((
            format!("bf16/{name}"),
            Shape { lengths: EVERY_TILE, ..activated(&[(Bf16, 269)], 144) },
        ));
        shapes.push((format!("mixed/{name}"), activated(&[(Q4, 70), (Q8, 33)], 331)));
        cases.push(Case::new(format!("linear/bf16/{name}-tail"), move || gelu_tail(finish)));
    }

    for (name, shape) in shapes {
        cases.push(Case::new(format!("linear/{name}"), move || shape.trial()));
    }
    cases.extend([Bf16, Q4, Q8].map(|f| Case::new(format!("linear/{f}/huge"), move || huge(f))));
    for (format, inner) in [(Q4, 8320), (Bf16, 384), (Fp8, 200)] {
        cases.push(Case::new(format!("linear/{format}/mlp"), move || mlp(format, inner)));
    }
    cases
}

impl Shape {
    fn plain(matrices: &[(Format, usize)], cols: usize) -> Self {
        let matrices = matrices.to_vec();
        Self { matrices, cols, norm: false, bias: false, finish: Epilogue::Store, lengths: FEW }
    }

    fn trial(&self) -> Result<Trial, Error> {
        let (mut data, mut builder) = (Data::new(), Builder::default());
        let Self { cols, finish, .. } = *self;
        let (formats, rows): (Vec<Format>, Vec<usize>) = self.matrices.iter().copied().unzip();
        let products: usize = rows.iter().sum();
        // SwiGLU multiplies two products, each with its own error.
        let (width, factors) =
            if finish == Epilogue::SwiGlu { (products / 2, 2.0) } else { (products, 1.0) };

        let input = builder.embed(data.inputs(cols, if self.norm { 0.4 } else { 1.7 }));
        let output = match finish {
            Epilogue::Add => builder.embed(data.inputs(width, 1.0)),
            _ => builder.buffer(Rows::Tokens, width),
        };
        builder.push(Op::Linear(Linear {
            input,
            norm: self.norm.then(|| data.norm(cols, 0.01)),
            matrices: self.matrices.iter().map(|&(f, rows)| data.matrix(f, rows, cols)).collect(),
            bias: self.bias.then(|| data.vector(products, -0.5, 0.5)),
            epilogue: finish,
            output,
        }));
        let script = Script::rows(self.lengths, &[1, 6]);
        Ok(Trial::new(expose(builder, output, width)?, script, factors * product_noise(&formats)))
    }
}

/// A SwiGLU and its down projection, between which a back end may keep the values as it likes.
fn mlp(format: Format, inner: usize) -> Result<Trial, Error> {
    const WIDTH: usize = 72;
    let (mut data, mut builder) = (Data::new(), Builder::default());
    let input = builder.embed(data.inputs(WIDTH, 0.4));
    let halves = vec![data.matrix(format, inner, WIDTH), data.matrix(format, inner, WIDTH)];
    let gated = builder.project(input, Some(data.norm(WIDTH, 0.01)), halves, Epilogue::SwiGlu);
    let output =
        builder.project(gated, None, vec![data.matrix(format, WIDTH, inner)], Epilogue::Store);
    let script = Script::rows(&[1, 8, 17, 33, 131], &[1, 6]);
    Ok(Trial::new(expose(builder, output, WIDTH)?, script, 3.0 * product_noise(&[format])))
}

/// One table as embedding and as output head, with the head running on picked rows only.
fn tied(format: Format) -> Result<Trial, Error> {
    let (mut data, mut builder) = (Data::new(), Builder::default());
    let table = data.matrix(format, 99, 300);
    let embedded = builder.embed(table.clone());
    let picked = builder.gather(embedded);
    let logits = builder.project(picked, Some(data.norm(300, 1e-3)), vec![table], Epilogue::Store);
    let script = Script::rows(&[99], &[1]).picking(&[(0, 40, 0)]).picking(&[(0, 40, 1), (1, 9, 2)]);
    Ok(Trial::new(builder.finish(logits, 97)?, script, product_noise(&[format])))
}

/// Inputs with a single one, so that each output is one decoded weight and no error can average out.
fn each_weight(format: Format) -> Result<Trial, Error> {
    const COLS: usize = 520;
    let mut builder = Builder::default();
    let input = builder.embed(identity(COLS));
    let output =
        builder.project(input, None, vec![Data::new().matrix(format, 70, COLS)], Epilogue::Store);
    let script = Script::rows(&[COLS, 24], &[1, 1, 8]);
    Ok(Trial::new(expose(builder, output, 70)?, script, noise::BF16))
}

/// Below -2.5, the two forms of GELU differ by a twentieth or more of their value.
fn gelu_tail(finish: Epilogue) -> Result<Trial, Error> {
    const WIDTH: usize = 40;
    let mut builder = Builder::default();
    let values = Data::new().values(INPUT_ROWS * WIDTH, -3.5, -2.5);
    let input = builder.embed(Matrix::from_values(WIDTH, values));
    let output = builder.project(input, None, vec![identity(WIDTH)], finish);
    Ok(Trial::new(expose(builder, output, WIDTH)?, Script::rows(FEW, &[]), noise::BF16))
}

fn identity(width: usize) -> Matrix {
    let values = (0..width * width).map(|index| f32::from(index % (width + 1) == 0));
    Matrix::from_values(width, values.collect())
}

/// Real models have activations past the range of half precision.
fn huge(format: Format) -> Result<Trial, Error> {
    let (mut data, mut builder) = (Data::new(), Builder::default());
    let input = builder.embed(data.inputs(192, 300_000.0));
    let output = builder.project(input, None, vec![data.matrix(format, 64, 192)], Epilogue::Store);
    Ok(Trial::new(expose(builder, output, 64)?, Script::rows(FEW, &[]), product_noise(&[format])))
}
