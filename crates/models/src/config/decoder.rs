//! A text model: a list of layers between an embedding and a head.

use serde_json::Value;

use super::fields::{ConfigFields, whole};
use super::layer::{AttentionConfig, Defaults, FeedForwardConfig, LayerConfig, MixerConfig};
use super::limits::{MAX_LAYERS, MAX_POSITIONS, MAX_VOCAB, MAX_WIDTH};
use crate::Error;
use crate::error::quoted;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DecoderConfig {
    pub(crate) hidden: usize,
    /// Rows of the embedding and the head, padding included.
    pub(crate) vocab: usize,
    /// The longest context that the model was made for.
    pub(crate) max_positions: usize,
    /// Of the norms outside the layers.
    pub(crate) norm_epsilon: f32,
    /// Whether the head is the embedding.
    pub(crate) tied: bool,
    pub(crate) layers: Vec<LayerConfig>,
    /// The layer inside the MTP head, in a family that can have one.
    pub(crate) mtp_layer: Option<LayerConfig>,
}

impl DecoderConfig {
    /// A plain decoder, in which every layer has attention and `feed_forward`. A family then
    /// changes the layers that differ.
    pub(crate) fn read(
        fields: ConfigFields<'_>,
        defaults: &Defaults,
        feed_forward: FeedForwardConfig,
    ) -> Result<Self, Error> {
        if let Some(name) = fields.text("hidden_act")?
            && !["silu", "swish"].contains(&name)
        {
            return Err(fields.unsupported(format!("the activation {}", quoted(name))));
        }
        let hidden = fields.count("hidden_size", MAX_WIDTH)?;
        let max_positions = fields.count_or(
            "max_position_embeddings",
            MAX_POSITIONS,
            defaults.max_position_embeddings,
        )?;
        let attention = AttentionConfig::read(fields, defaults, hidden, max_positions)?;
        let norm_epsilon = fields.real_or("rms_norm_eps", 1e-20..=1.0, 1e-6)?;

        let mut layers = Vec::new();
        let layer_count = fields.count("num_hidden_layers", MAX_LAYERS)?;
        for window in windows(fields, defaults, layer_count)? {
            let mixer = MixerConfig::Attention(AttentionConfig { window, ..attention.clone() });
            layers.push(LayerConfig { hidden, norm_epsilon, mixer, feed_forward });
        }
        Ok(Self {
            hidden,
            vocab: fields.count("vocab_size", MAX_VOCAB)?,
            max_positions: attention.rope.max_positions(max_positions),
            norm_epsilon,
            tied: fields.flag_or("tie_word_embeddings", false)?,
            layers,
            mtp_layer: None,
        })
    }
}

/// Each layer's sliding window. It belongs to the layers that `layer_types` calls
/// `sliding_attention`, or to all if it calls none so: a window that is switched on is never lost.
fn windows(
    fields: ConfigFields<'_>,
    defaults: &Defaults,
    layers: usize,
) -> Result<Vec<Option<usize>>, Error> {
    let Some(window) = window(fields, defaults)? else { return Ok(vec![None; layers]) };
    let is_sliding = |kind: &Value| Some(kind.as_str()? == "sliding_attention");
    let sliding = fields.list("layer_types", "a list of names", is_sliding)?.unwrap_or_default();
    if sliding.len() == layers && sliding.contains(&true) {
        Ok(sliding.into_iter().map(|slides| slides.then_some(window)).collect())
    } else {
        Ok(vec![Some(window); layers])
    }
}

fn window(fields: ConfigFields<'_>, defaults: &Defaults) -> Result<Option<usize>, Error> {
    if !fields.flag_or("use_sliding_window", defaults.use_sliding_window)? {
        return Ok(None);
    }
    let key = "sliding_window";
    let window = match fields.json().get(key) {
        None => defaults.sliding_window,
        // Configs say "no window" in all of these ways.
        Some(Value::Null | Value::Bool(false)) => None,
        Some(value) if value.as_f64().is_some_and(|length| length <= 0.0) => None,
        Some(value) => Some(whole(value).ok_or_else(|| fields.wrong(key, "a whole number"))?),
    };
    fields.record(key, window);
    Ok(window)
}
