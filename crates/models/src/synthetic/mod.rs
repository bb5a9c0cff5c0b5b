//! Models with real shapes and random weights, which take no file and no memory of their own.

pub(crate) mod shapes;
mod tokenizer;

use std::path::Path;
use std::sync::OnceLock;

use ninfer_weights::{Format, Matrix};
use serde_json::Value;

pub(crate) use self::tokenizer::resources;
use crate::config::Fields;
use crate::families::Family;
use crate::parameter::{Part, Slot};
use crate::sources::Origin;
use crate::{Error, Model};

/// A name, and what makes its config.
type Entry = (&'static str, fn() -> Value);

const MODELS: [Entry; 6] = [
    ("qwen3.6-27b", shapes::qwen_27b),
    ("qwen3.6-35b-a3b", shapes::qwen_35b_a3b),
    ("small", shapes::small),
    ("small-moe", shapes::small_moe),
    ("tiny", shapes::tiny),
    ("tiny-moe", shapes::tiny_moe),
];

/// Rows of the head that are no tokens, as in Qwen3.6.
const PADDING_ROWS: usize = 243;

pub(crate) fn name_in(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("synthetic:")
}

pub(crate) fn open(path: &Path, name: &str) -> Result<Model, Error> {
    let Some((_, json)) = MODELS.iter().find(|(known, _)| *known == name) else {
        let names = MODELS.map(|(name, _)| name).join(", ");
        return Err(Error::model(
            path,
            format!("there is no such synthetic model; choose from {names}"),
        ));
    };
    let (family, config) = Family::read_config(Fields::new(path, &json()))?;
    let weights =
        config.slots().into_iter().map(|slot| (slot.parameter, matrix(slot, Format::Bf16)));
    Ok(Model {
        name: format!("synthetic:{name}"),
        path: path.to_owned(),
        family,
        weights: weights.collect(),
        origin: Origin::Synthetic(config.vocab - PADDING_ROWS),
        config,
        tokens: OnceLock::new(),
    })
}

/// Random weights, made directly in `format`.
///
/// Each projection keeps its input's scale, and each layer adds only a little to the residual. That
/// therefore stays particular to its token, which spreads the routing over the experts.
pub(crate) fn matrix(Slot { parameter, rows, cols }: Slot, format: Format) -> Matrix {
    use Part::*;
    let seed = ((parameter.layer.map_or(0, |layer| layer + 1) as u64) << 8) + parameter.part as u64;
    let around = |mean: f32, deviation| {
        let values = Matrix::random(Format::F32, 1, rows * cols, seed, deviation).to_values();
        Matrix::from_values(cols, values.into_iter().map(|value| mean + value).collect())
    };
    let neutral = 1.0 / (cols as f32).sqrt();
    let deviation = match parameter.part {
        // Factors of either sign keep a tied head from predicting the token that it was given.
        FinalNorm => return around(-1.0, 2.0 / (rows as f32).sqrt()),
        InputNorm | FeedForwardNorm | QueryNorm | KeyNorm => return around(0.0, 0.1),
        DeltaNorm => return around(1.0, 0.1),
        // The heads forget over tens to thousands of tokens.
        ALog | DtBias => return around(-2.0, 1.0),
        Convolution => return around(0.0, 0.5),
        Embedding | Head => 1.0,
        AttentionOutput | DeltaOutput | Down | ExpertDown | SharedDown => neutral / 2.0,
        _ => neutral,
    };
    Matrix::random(format, rows, cols, seed, deviation)
}
