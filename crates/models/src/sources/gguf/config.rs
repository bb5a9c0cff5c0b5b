//! GGUF metadata, turned back into the Hugging Face config that it was made from.

use ninfer_program::limits;
use ninfer_weights::Gguf;
use ninfer_weights::gguf::Value as Metadata;
use serde_json::{Value, json};

use crate::Error;
use crate::config::{Fields, MAX_HEADS, MAX_LAYERS, MAX_WIDTH};
use crate::families::Family;

/// Keys that only change their name.
const MEMBERS: [(&str, &str); 15] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("full_attention_interval", "full_attention_interval"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];

const ROPE_MEMBERS: [(&str, &str); 10] = [
    ("rope.freq_base", "rope_theta"),
    ("rope.dimension_sections", "mrope_section"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

pub(super) fn translate(gguf: &Gguf, family: &Family) -> Result<Value, Error> {
    let (tensors, keys) = (&gguf.tensors, keys_under(gguf, &format!("{}.", family.gguf)));
    let fields = Fields::new(tensors.path(), &keys);

    let mut config = rename(&keys, &MEMBERS);
    // The blocks include the layers that only draft.
    let blocks = fields.count("block_count", MAX_LAYERS)?;
    let drafting = match keys["nextn_predict_layers"].as_u64() {
        Some(0) => 0,
        _ => fields.count_or("nextn_predict_layers", blocks - 1, 0)?,
    };
    config["num_hidden_layers"] = (blocks - drafting).into();
    config["vocab_size"] = tensors.get("token_embd.weight")?.matrix().rows().into();
    config["tie_word_embeddings"] = (!tensors.contains("output.weight")).into();
    config["attention_bias"] = tensors.names().any(|name| name.ends_with("attn_q.bias")).into();
    config["mlp_bias"] = tensors.contains("blk.0.ffn_up.bias").into();
    config["norm_topk_prob"] = true.into();
    if config["num_experts"] == 0 {
        config["num_experts"] = Value::Null;
    }
    if fields.has("ssm.inner_size") {
        let heads = fields.count("ssm.time_step_rank", MAX_HEADS)?;
        config["linear_value_head_dim"] =
            (fields.count("ssm.inner_size", MAX_WIDTH)? / heads).into();
    }
    let kind =
        |flag: &Value| Some(if flag.as_bool()? { "linear_attention" } else { "full_attention" });
    if let Some(kinds) = fields.list("attention.recurrent_layers", "a list of flags", kind)? {
        config["layer_types"] = kinds.into_iter().take(blocks - drafting).collect();
    }

    let hidden = fields.count("embedding_length", MAX_WIDTH)?;
    let usual = hidden / fields.count("attention.head_count", MAX_HEADS)?;
    let head_dim = fields.count_or("attention.key_length", limits::HEAD_DIM, usual)?;
    config["head_dim"] = head_dim.into();
    config["rope_parameters"] = rope(gguf, &keys)?;
    let turned = fields.count_or("rope.dimension_count", head_dim, head_dim)?;
    config["rope_parameters"]["partial_rotary_factor"] = (turned as f64 / head_dim as f64).into();
    Ok(config)
}

fn rope(gguf: &Gguf, keys: &Value) -> Result<Value, Error> {
    let mut rope = rename(keys, &ROPE_MEMBERS);
    // A factor of zero is no factor, and one without a type is linear.
    let scaled = rope["factor"].as_f64().is_some_and(|factor| factor != 0.0);
    if rope["rope_type"] == "none" || rope["rope_type"] == "linear" && !scaled {
        rope["rope_type"] = Value::Null;
    } else if rope["rope_type"].is_null() && scaled {
        rope["rope_type"] = "linear".into();
    }
    if gguf.tensors.contains("rope_freqs.weight") {
        let divisors = gguf.tensors.get("rope_freqs.weight")?;
        let short = matches!(*divisors.shape(), [1..=limits::HEAD_DIM]);
        if !short || !rope["rope_type"].is_null() {
            let reason = "its rope_freqs do not fit its RoPE settings; convert the model again";
            return Err(Error::model(gguf.tensors.path(), reason));
        }
        rope["rope_type"] = "per_frequency".into();
        rope["factors"] = divisors.to_values().into();
    }
    Ok(rope)
}

/// The metadata whose keys begin with `prefix`, without it.
pub(super) fn keys_under(gguf: &Gguf, prefix: &str) -> Value {
    let own = |(key, value): (&String, &Metadata)| {
        Some((key.strip_prefix(prefix)?.to_owned(), to_json(value)))
    };
    gguf.metadata.iter().filter_map(own).collect()
}

fn rename(keys: &Value, names: &[(&str, &str)]) -> Value {
    names.iter().filter_map(|&(key, member)| Some((member, keys.get(key)?.clone()))).collect()
}

fn to_json(value: &Metadata) -> Value {
    match value {
        Metadata::Bool(flag) => json!(flag),
        Metadata::Int(number) => json!(number),
        Metadata::Float(number) if number.is_finite() => json!(number),
        // JSON would make it null, which reads as absent.
        Metadata::Float(number) => json!(number.to_string()),
        Metadata::Text(text) => json!(text),
        // No list that matters is longer or nested.
        Metadata::Array(values) => {
            let flat = values.iter().filter(|value| value.as_array().is_none());
            flat.take(MAX_LAYERS + 1).map(to_json).collect()
        }
    }
}
