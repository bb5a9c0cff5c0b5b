//! Qwen3.5, whose architecture Qwen3.6 and 3.8 share: gated attention among gated delta nets.

use ninfer_program::{HeadOrder, limits};
use serde_json::Value;

use super::{Family, Preset, Presets};
use crate::Error;
use crate::config::fields::whole;
use crate::config::{
    Config, Defaults, DeltaNetShape, FeedForward, Fields, MAX_HEADS, MAX_LAYERS, MAX_WIDTH,
    Rotation,
};
use crate::tower::Kind;

/// From the model cards.
const PRESETS: Presets = Presets {
    thinking: Preset { temperature: 1.0, top_p: 0.95, top_k: 20 },
    thinking_for_code: Some(Preset { temperature: 0.6, top_p: 0.95, top_k: 20 }),
    direct: Preset { temperature: 0.7, top_p: 0.8, top_k: 20 },
};

pub(super) const DENSE: Family = Family {
    name: "qwen3.5",
    class: "Qwen3_5ForCausalLM",
    model_types: &["qwen3_5_text", "qwen3_5"],
    gguf: "qwen35",
    gguf_pairs_adjacent: false,
    drafts: true,
    tower: Some(Kind::Qwen),
    presets: Some(PRESETS),
    read: |fields| read(fields, FeedForward::dense(fields, false)?),
};

pub(super) const MOE: Family = Family {
    name: "qwen3.5-moe",
    class: "Qwen3_5MoeForCausalLM",
    model_types: &["qwen3_5_moe_text", "qwen3_5_moe"],
    gguf: "qwen35moe",
    gguf_pairs_adjacent: false,
    drafts: true,
    tower: Some(Kind::Qwen),
    presets: Some(PRESETS),
    read: |fields| {
        let shared_width = fields.count("shared_expert_intermediate_size", MAX_WIDTH)?;
        read(fields, FeedForward::experts(fields, Some(shared_width))?)
    },
};

fn read(fields: Fields<'_>, feed_forward: FeedForward) -> Result<Config, Error> {
    let defaults = Defaults { head_dim: Some(256), max_positions: 32768, rotary_fraction: 0.25 };
    let mut config = Config::read(fields, &defaults, feed_forward)?;
    config.norm_offset = 1.0;
    config.attention.head_norms = true;
    config.attention.gated = true;
    config.rotation.sections = Some(sections(Rotation::settings(fields)?)?);
    let recurrent = recurrent_layers(fields, config.layers.len())?;
    for (layer, recurrent) in config.layers.iter_mut().zip(recurrent) {
        layer.delta_net = recurrent.then(|| delta_net(fields)).transpose()?;
    }
    Ok(config)
}

fn sections(settings: Fields<'_>) -> Result<[usize; 3], Error> {
    let expected = "a list of three whole numbers";
    let list = settings.list("mrope_section", expected, whole)?.unwrap_or(vec![11, 11, 10]);
    list.first_chunk().copied().ok_or_else(|| settings.wrong("mrope_section", expected))
}

fn recurrent_layers(fields: Fields<'_>, layers: usize) -> Result<Vec<bool>, Error> {
    let expected = format!("a list of {layers}, each full_attention or linear_attention");
    let is_recurrent = |kind: &Value| match kind.as_str()? {
        "linear_attention" => Some(true),
        "full_attention" => Some(false),
        _ => None,
    };
    match fields.list("layer_types", &expected, is_recurrent)? {
        Some(list) if list.len() == layers => Ok(list),
        Some(_) => Err(fields.wrong("layer_types", expected)),
        None => {
            let interval = fields.count_or("full_attention_interval", MAX_LAYERS, 4)?;
            Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect())
        }
    }
}

fn delta_net(fields: Fields<'_>) -> Result<DeltaNetShape, Error> {
    let key_heads = fields.count("linear_num_key_heads", MAX_HEADS)?;
    let value_heads = fields.count("linear_num_value_heads", MAX_HEADS)?;
    if !value_heads.is_multiple_of(key_heads) {
        let expected = format!("a divisor of the {value_heads} value heads");
        return Err(fields.wrong("linear_num_key_heads", expected));
    }
    Ok(DeltaNetShape {
        key_heads,
        value_heads,
        key_dim: fields.count("linear_key_head_dim", limits::HEAD_DIM)?,
        value_dim: fields.count("linear_value_head_dim", limits::HEAD_DIM)?,
        taps: fields.count_or("linear_conv_kernel_dim", limits::CONV_TAPS, 4)?,
        head_order: HeadOrder::Grouped,
    })
}
