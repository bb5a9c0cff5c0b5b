//! Models with real shapes and random weights, which take no file and no memory of their own.

pub(crate) mod shapes;
mod tokenizer;
mod tower;

use std::path::Path;
use std::sync::OnceLock;

use ninfer_chat::Resources;
use ninfer_weights::{Format, Matrix};
use serde_json::Value;

pub(crate) use self::tower::tower;
use crate::config::{Fields, MAX_LAYERS};
use crate::families::Family;
use crate::parameter::{Part, Slot, Weights};
use crate::sources::Origin;
use crate::{Error, Model};

/// A name, and what makes its config.
type Entry = (&'static str, fn() -> Value);

const MODELS: [Entry; 8] = [
    ("qwen3.6-27b", shapes::qwen_27b),
    ("qwen3.6-27b-vision", shapes::qwen_27b_vision),
    ("qwen3.6-35b-a3b", shapes::qwen_35b_a3b),
    ("small", shapes::small),
    ("small-moe", shapes::small_moe),
    ("tiny", shapes::tiny),
    ("tiny-moe", shapes::tiny_moe),
    ("tiny-vision", shapes::tiny_vision),
];

/// Rows of the head that are no tokens, as in Qwen3.6.
const PADDING_ROWS: usize = 243;

/// What a synthetic model has beside its text model's weights.
pub(crate) struct Synthetic {
    pub(crate) tokens: usize,
    /// Its tower's config, or null.
    pub(crate) tower: Value,
}

impl Synthetic {
    pub(crate) fn resources(&self) -> Resources {
        tokenizer::resources(self.tokens, !self.tower.is_null())
    }
}

/// Whether `path` names a synthetic model, and so no file.
pub fn is_synthetic(path: &Path) -> bool {
    name_in(path).is_some()
}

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
    let json = json();
    let (family, config) = Family::read_config(Fields::new(path, &json))?;
    let (tokens, tower) = (config.vocab - PADDING_ROWS, json["vision_config"].clone());
    Ok(Model {
        name: format!("synthetic:{name}"),
        path: path.to_owned(),
        family,
        weights: weights(config.slots()),
        origin: Origin::Synthetic(Synthetic { tokens, tower }),
        config,
        tokens: OnceLock::new(),
    })
}

pub(crate) fn weights(slots: Vec<Slot>) -> Weights {
    slots.into_iter().map(|slot| (slot.parameter, matrix(slot, Format::Bf16))).collect()
}

/// Random weights, made directly in `format`.
///
/// Each projection keeps its input's scale, and each layer adds only a little to the residual. That
/// therefore stays particular to its token, which spreads the routing over the experts.
pub(crate) fn matrix(Slot { parameter, rows, cols }: Slot, format: Format) -> Matrix {
    use Part::*;
    let layer = if parameter.draft { Some(MAX_LAYERS) } else { parameter.layer };
    let seed = ((layer.map_or(0, |layer| layer + 1) as u64) << 8) + parameter.part as u64;
    let around = |mean, deviation| scattered(rows, cols, seed, mean, deviation);
    let neutral = 1.0 / (cols as f32).sqrt();
    let deviation = match parameter.part {
        // Factors of either sign keep a tied head from predicting the token that it was given.
        FinalNorm => return around(-1.0, 2.0 / (rows as f32).sqrt()),
        InputNorm | FeedForwardNorm | QueryNorm | KeyNorm => return around(0.0, 0.1),
        EmbeddingNorm | HiddenNorm => return around(0.0, 0.1),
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

fn scattered(rows: usize, cols: usize, seed: u64, mean: f32, deviation: f32) -> Matrix {
    let values = Matrix::random(Format::F32, 1, rows * cols, seed, deviation).to_values();
    Matrix::from_values(cols, values.into_iter().map(|value| mean + value).collect())
}
