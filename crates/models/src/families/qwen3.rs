//! Qwen3: Llama with a norm on each query and key head, and optionally experts.

use super::{Family, Preset, Presets};
use crate::Error;
use crate::config::fields::whole;
use crate::config::{Config, Defaults, FeedForward, Fields, MAX_LAYERS};

/// From the model cards.
const PRESETS: Presets = Presets {
    thinking: Preset { temperature: 0.6, top_p: 0.95, top_k: 20 },
    thinking_for_code: None,
    direct: Preset { temperature: 0.7, top_p: 0.8, top_k: 20 },
};

pub(super) const DENSE: Family = Family {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    model_types: &["qwen3"],
    gguf: "qwen3",
    gguf_pairs_adjacent: false,
    drafts: false,
    tower: None,
    presets: Some(PRESETS),
    read: |fields| read(fields, Some(128), FeedForward::dense(fields, false)?),
};

pub(super) const MOE: Family = Family {
    name: "qwen3-moe",
    class: "Qwen3MoeForCausalLM",
    model_types: &["qwen3_moe"],
    gguf: "qwen3moe",
    read: read_moe,
    ..DENSE
};

fn read(
    fields: Fields<'_>,
    head_dim: Option<usize>,
    feed_forward: FeedForward,
) -> Result<Config, Error> {
    if fields.flag_or("use_sliding_window", false)? {
        return Err(fields.unsupported("sliding-window attention"));
    }
    let defaults = Defaults { head_dim, max_positions: 32768, rotary_fraction: 1.0 };
    let mut config = Config::read(fields, &defaults, feed_forward)?;
    config.attention.head_norms = true;
    Ok(config)
}

fn read_moe(fields: Fields<'_>) -> Result<Config, Error> {
    if !fields.flag_or("norm_topk_prob", false)? {
        return Err(fields.unsupported("expert weights that do not add up to one (norm_topk_prob)"));
    }
    let mut config = read(fields, None, FeedForward::experts(fields, None)?)?;
    let step = fields.count_or("decoder_sparse_step", MAX_LAYERS, 1)?;
    let dense =
        fields.list("mlp_only_layers", "a list of layer numbers", whole)?.unwrap_or_default();
    for (index, layer) in config.layers.iter_mut().enumerate() {
        if dense.contains(&index) || !(index + 1).is_multiple_of(step) {
            layer.feed_forward = FeedForward::dense(fields, false)?;
        }
    }
    Ok(config)
}
