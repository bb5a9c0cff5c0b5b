//! The programs that can be timed.

use std::path::Path;

use anyhow::{Context, Result, bail};
use ninfer_models::Model;
use ninfer_program::{Attention, Builder, KvDtype, Op, Program, RmsNorm, Rope, Rows};
use ninfer_weights::{Format, Matrix};

/// As many as the 27B has.
const ATTENTION_LAYERS: usize = 16;

pub(crate) fn named(model: &str) -> Result<(Program, KvDtype)> {
    let (model, kv) = model.split_once(",kv=").unwrap_or((model, "bf16"));
    let kv =
        KvDtype::ALL.into_iter().find(|known| known.name() == kv).context("unknown KV type")?;
    let program = match model.split_once(':') {
        Some(("attention", shape)) => attention(shape)?,
        Some(("delta", heads)) => crate::hybrid::delta_net(heads.parse()?)?,
        Some(("experts", format)) => crate::hybrid::experts(format)?,
        Some(("linear", shape)) => crate::linear::program(shape)?,
        _ => whole(model)?,
    };
    Ok((program, kv))
}

/// A synthetic model or a file, and then maybe a comma and a format.
fn whole(model: &str) -> Result<Program> {
    let named = |name| Format::ALL.into_iter().find(|format| format.to_string() == name);
    let (path, format) = match model.split_once(',') {
        Some((path, name)) => (path, Some(named(name).context("unknown format")?)),
        None => (model, None),
    };
    Ok(Model::open(Path::new(path))?.program(format, None)?)
}

/// Gated attention layers and nothing between them.
fn attention(shape: &str) -> Result<Program> {
    let sizes = shape.split('x').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
    let [heads, kv_heads, head_dim] = sizes[..] else { bail!("{shape} is not three sizes") };
    let (width, kv_width, pairs) = (heads * head_dim, kv_heads * head_dim, head_dim / 8);
    let mut builder = Builder::default();
    let input = builder.embed(Matrix::random(Format::Bf16, width, 2 * (width + kv_width), 1, 1.0));
    let output = builder.buffer(Rows::Tokens, width);
    let norm = RmsNorm { weight: vec![1.0; head_dim].into(), epsilon: 1e-6 };
    let frequencies = (0..pairs).map(|pair| 1e7f32.powf(-(pair as f32) / pairs as f32));
    let op = Attention {
        query: input.columns(0),
        gate: Some(input.columns(width)),
        key: input.columns(2 * width),
        value: input.columns(2 * width + kv_width),
        heads,
        kv_heads,
        head_dim,
        query_norm: Some(norm.clone()),
        key_norm: Some(norm),
        rope: Rope {
            frequencies: frequencies.collect(),
            axes: ninfer_program::Axes::TIME,
            amplitude: 1.0,
        },
        mask: ninfer_program::AttentionMask::Causal,
        output,
    };
    (0..ATTENTION_LAYERS).for_each(|_| builder.push(Op::Attention(op.clone())));
    let picked = builder.gather(output);
    Ok(builder.finish(picked, width)?)
}
