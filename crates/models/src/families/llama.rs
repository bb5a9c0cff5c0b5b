//! Llama, and the many models saved in its form, such as SmolLM2 and the text model of SmolVLM.

use super::Family;
use crate::Error;
use crate::config::{Config, Defaults, FeedForward, Fields};
use crate::error::quoted;
use crate::tower::Kind;

pub(super) const LLAMA: Family = Family {
    name: "llama",
    class: "LlamaForCausalLM",
    model_types: &["llama", "idefics3", "smolvlm"],
    gguf: "llama",
    gguf_pairs_adjacent: true,
    drafts: false,
    tower: Some(Kind::Idefics),
    presets: None,
    read,
};

fn read(fields: Fields<'_>) -> Result<Config, Error> {
    if let Some(other) = fields.text("model_type")?.filter(|it| !LLAMA.model_types.contains(it)) {
        return Err(fields.unsupported(format!("the text model {}", quoted(other))));
    }
    if fields.has("num_experts") {
        return Err(fields.unsupported("Llama layers with experts, as Mixtral has"));
    }
    let defaults = Defaults { head_dim: None, max_positions: 2048, rotary_fraction: 1.0 };
    Config::read(fields, &defaults, FeedForward::dense(fields, fields.flag_or("mlp_bias", false)?)?)
}
