//! Small programs that show whether a family of kernels agrees with the portable ones on a card.

use ninfer_program::{
    Attention, AttentionMask, Axes, Buffer, Builder, Capacity, Epilogue, Error, Executor, KvDtype,
    LogitsRequest, Op, PAGE_TOKENS, Program, Rope, Rows, Span,
};
use ninfer_weights::{Format, Matrix, minifloat};

use crate::families::Family;

/// The spans of one sequence. They take every shape of patch, and end within pages.
const LENGTHS: [usize; 3] = [29, 61, 211];
const TOKENS: usize = 211;
/// Of a row's size. The two sides' roundings come to a few thousandths, and a misplaced code or
/// scale to tenths.
const BOUND: f32 = 0.02;

/// Runs the family's program through both loaders, and says how the results differ if they do.
pub(crate) fn disagreement<Load>(
    family: Family,
    loaders: [Load; 2],
) -> Result<Option<String>, Error>
where
    Load: Fn(&Program, &Capacity) -> Result<Box<dyn Executor>, Error>,
{
    let programs = match family {
        Family::Fp8Linear => vec![linear(Format::Fp8, true)?, linear(Format::Fp8Block, true)?],
        Family::Fp4Linear => vec![linear(Format::Nvfp4, false)?],
        Family::Fp4Attention => vec![attention(64)?, attention(128)?, attention(256)?],
    };
    for program in &programs {
        let [found, expected] = loaders.each_ref().map(|load| play(program, load));
        if let Some(difference) = compare(&found?, &expected?) {
            return Ok(Some(difference));
        }
    }
    Ok(None)
}

/// Values that E4M3 holds exactly, once each run's largest is scaled to 448.
fn inputs(width: usize) -> Vec<f32> {
    let values = Matrix::random(Format::F32, TOKENS, width, 1, 1.0).to_values();
    let round = |(index, x): (usize, f32)| match index % 64 {
        0 => 3.5,
        _ => minifloat::decode_e4m3(minifloat::encode_e4m3(x.clamp(-3.5, 3.5))),
    };
    values.into_iter().enumerate().map(round).collect()
}

/// A SwiGLU, whose result depends on every product.
fn linear(format: Format, narrow: bool) -> Result<Program, Error> {
    const ROWS: usize = 200;
    const COLS: usize = 960;
    let mut builder = Builder::default();
    let input = builder.embed(Matrix::from_values(COLS, inputs(COLS)));
    let matrix = |seed| Matrix::random(format, ROWS, COLS, seed, 0.03).with_narrow_inputs(narrow);
    let output = builder.project(input, None, vec![matrix(2), matrix(3)], Epilogue::SwiGlu);
    expose(builder, output, ROWS)
}

fn attention(head_dim: usize) -> Result<Program, Error> {
    const HEADS: usize = 3;
    let (width, mut builder) = (HEADS * head_dim, Builder::default());
    let all = width + 2 * head_dim;
    let input = builder.embed(Matrix::from_values(all, inputs(all)));
    let output = builder.buffer(Rows::Tokens, width);
    builder.push(Op::Attention(Attention {
        query: input.columns(0),
        key: input.columns(width),
        value: input.columns(width + head_dim),
        gate: None,
        heads: HEADS,
        kv_heads: 1,
        head_dim,
        query_norm: None,
        key_norm: None,
        rope: Rope { frequencies: vec![0.3, 0.01].into(), axes: Axes::TIME, amplitude: 1.0 },
        mask: AttentionMask::Causal,
        output,
    }));
    expose(builder, output, width)
}

fn expose(mut builder: Builder, output: Buffer, width: usize) -> Result<Program, Error> {
    let picked = builder.gather(output);
    builder.finish(picked, width)
}

/// Each token's row of results.
fn play(
    program: &Program,
    load: impl Fn(&Program, &Capacity) -> Result<Box<dyn Executor>, Error>,
) -> Result<Vec<Vec<f32>>, Error> {
    let context: usize = LENGTHS.iter().sum();
    let pages: Vec<u32> = (0..context.div_ceil(PAGE_TOKENS) as u32).rev().collect();
    let capacity = Capacity {
        tokens: TOKENS,
        spans: 1,
        logit_rows: TOKENS,
        context,
        pages: pages.len(),
        slots: 1,
        drafts: 0,
        kv: KvDtype::Nvfp4,
    };
    let mut executor = load(program, &capacity)?;
    let tokens: Vec<u32> = (0..TOKENS as u32).collect();
    let picks = [LogitsRequest { all_logits: true, ..LogitsRequest::default() }; TOKENS];
    let mut rows = Vec::new();
    for length in LENGTHS {
        let start = rows.len();
        let span = Span {
            tokens: &tokens[TOKENS - length..],
            start,
            block_table: &pages[..(start + length).div_ceil(PAGE_TOKENS)],
            logit_rows: &picks[..length],
            ..Span::default()
        };
        rows.extend(executor.run(&[span])?.into_iter().map(|answer| answer.logits));
    }
    Ok(rows)
}

fn compare(found: &[Vec<f32>], expected: &[Vec<f32>]) -> Option<String> {
    found.iter().zip(expected).enumerate().find_map(|(index, (found, expected))| {
        let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let share = (error / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
        let percent = 100.0 * share;
        (share.is_nan() || share > BOUND).then(|| format!("token {index} is off by {percent:.1}%"))
    })
}

#[cfg(test)]
mod tests {
    use super::compare;

    #[test]
    fn rounding_agrees_and_a_wrong_value_a_nan_or_no_result_does_not() {
        let verdict = |found: [f32; 2], expected: [f32; 2]| {
            compare(&[vec![1.0], found.into()], &[vec![1.0], expected.into()])
        };
        assert_eq!(verdict([3.01, -3.99], [3.0, -4.0]), None);
        assert_eq!(verdict([3.0, -3.5], [3.0, -4.0]).unwrap(), "token 1 is off by 10.0%");
        assert!(verdict([f32::NAN, -4.0], [3.0, -4.0]).is_some());
        assert!(verdict([0.0; 2], [0.0; 2]).is_some());
    }
}
