//! The configs of the published Qwen3.6 models, and of smaller ones in their likeness.

use serde_json::{Value, json};

pub(crate) fn qwen_27b() -> Value {
    json!({
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 64,
        "max_position_embeddings": 262_144,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rope_theta": 1e7,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    })
}

pub(crate) fn qwen_35b_a3b() -> Value {
    let shape = json!({
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
    });
    with_experts(amend(qwen_27b(), shape), 256, 8, 512)
}

/// The tower that all the published models have.
pub(crate) fn qwen_tower() -> Value {
    json!({
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "num_position_embeddings": 2304,
    })
}

pub(super) fn qwen_27b_vision() -> Value {
    amend(qwen_27b(), json!({ "vision_config": qwen_tower() }))
}

pub(super) fn small() -> Value {
    let shape = json!({
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": true,
    });
    amend(qwen_27b(), shape)
}

pub(super) fn small_moe() -> Value {
    with_experts(amend(small(), json!({ "num_hidden_layers": 12 })), 64, 8, 256)
}

pub(super) fn tiny() -> Value {
    let shape = json!({
        "vocab_size": 1024,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "max_position_embeddings": 8192,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    });
    amend(qwen_27b(), shape)
}

pub(super) fn tiny_moe() -> Value {
    with_experts(tiny(), 16, 4, 64)
}

pub(super) fn tiny_vision() -> Value {
    amend(tiny(), json!({ "vision_config": amend(qwen_tower(), json!({ "depth": 2 })) }))
}

fn with_experts(dense: Value, count: usize, chosen: usize, width: usize) -> Value {
    let experts = json!({
        "model_type": "qwen3_5_moe_text",
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
    });
    amend(dense, experts)
}

fn amend(mut config: Value, changes: Value) -> Value {
    for (key, value) in changes.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    config
}
