//! `Linear` over matrices that allow 8-bit inputs. Such rounding is judged by perplexity, so these
//! inputs are ones that it leaves as they are, and the bounds are those of any other matrix.

use ninfer_program::{Builder, Epilogue, Error, RmsNorm};
use ninfer_weights::minifloat::{decode_e2m1, decode_e4m3, encode_e2m1, encode_e4m3};
use ninfer_weights::{Format, Matrix};

use super::product_noise;
use crate::data::{Data, INPUT_ROWS, expose};
use crate::script::Script;
use crate::{Case, Trial};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for format in [Format::Fp8, Format::Fp8Block, Format::Nvfp4] {
        let shapes = [
            ("mixed", Epilogue::Store, vec![(format, 70), (Format::Bf16, 5), (format, 33)], 331),
            ("swiglu", Epilogue::SwiGlu, vec![(format, 136); 2], 576),
            ("deep", Epilogue::Store, vec![(format, 40)], 4224),
        ];
        for (name, epilogue, matrices, cols) in shapes {
            let name = format!("linear/{format}/8-bit-{name}");
            cases.push(Case::new(name, move || trial(format, epilogue, &matrices, cols)));
        }
    }
    cases
}

/// The size of a column's inputs, and of its norm's weight: a power of two that changes now and then.
fn size(col: usize) -> f32 {
    [1.0, 0.5, 2.0][col / 256 % 3]
}

/// Inputs that the 8-bit form which goes with `format` holds exactly.
fn inputs(data: &mut Data, format: Format, cols: usize) -> Matrix {
    let count = INPUT_ROWS * cols;
    let e2m1 = |x| decode_e2m1(encode_e2m1(x));
    let pairs = data.values(count, -6.0, 6.0).into_iter().zip(data.values(count, -6.0, 6.0));
    let values = pairs.enumerate().map(|(index, (first, second))| {
        let (row, col) = (index / cols, index % cols);
        let value = match format {
            // The first of a group sets its scales.
            Format::Nvfp4 if col % 16 == 0 => (6.0 + 6.0 / 32.0) * first.signum(),
            Format::Nvfp4 => e2m1(first) + e2m1(second) / 32.0,
            _ if col % 16 == 0 => 7.0 * first.signum(),
            _ => decode_e4m3(encode_e4m3(first)),
        };
        value * size(col + 256 * row) / [4.0, 8.0][row % 2]
    });
    Matrix::from_values(cols, values.collect())
}

fn trial(
    format: Format,
    epilogue: Epilogue,
    matrices: &[(Format, usize)],
    cols: usize,
) -> Result<Trial, Error> {
    let mut data = Data::new();
    let mut builder = Builder::default();
    let input = builder.embed(inputs(&mut data, format, cols));
    let gated = epilogue == Epilogue::SwiGlu;
    let width = matrices.iter().map(|&(_, rows)| rows).sum::<usize>() / if gated { 2 } else { 1 };
    let matrix = |&(format, rows)| data.matrix(format, rows, cols).with_narrow_inputs(true);
    let matrices: Vec<Matrix> = matrices.iter().map(matrix).collect();
    let norm = gated.then(|| RmsNorm { weight: (0..cols).map(size).collect(), epsilon: 0.1 });
    let output = builder.project(input, norm, matrices, epilogue);
    let noise = product_noise(&[format]) * if gated { 2.0 } else { 1.0 };
    Ok(Trial::new(expose(builder, output, width)?, Script::rows(&[20, 40, 141], &[]), noise))
}
