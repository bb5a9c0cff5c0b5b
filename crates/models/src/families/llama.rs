//! Llama, and the many models saved in its form, such as SmolLM2.

use super::Family;
use crate::Error;
use crate::config::{Config, Defaults, FeedForward, Fields};

pub(super) const LLAMA: Family = Family {
    name: "llama",
    class: "LlamaForCausalLM",
    model_types: &["llama"],
    gguf: "llama",
    gguf_pairs_adjacent: true,
    presets: None,
    read,
};

fn read(fields: Fields<'_>) -> Result<Config, Error> {
    if fields.has("num_experts") {
        return Err(fields.unsupported("Llama layers with experts, as Mixtral has"));
    }
    let defaults = Defaults { head_dim: None, max_positions: 2048, rotary_fraction: 1.0 };
    Config::read(fields, &defaults, FeedForward::dense(fields, fields.flag_or("mlp_bias", false)?)?)
}
