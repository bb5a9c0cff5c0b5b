//! The configs of the published Qwen3.6 models. `.ninfer` files before version 3 only name their
//! model, so these values are part of that format and must not change.

use serde_json::{Value, json};

pub(crate) fn qwen_27b() -> Value {
    json!({
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 64,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "full_attention_interval": 4,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rope_parameters": rope(),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    })
}

pub(crate) fn qwen_35b_a3b() -> Value {
    json!({
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_parameters": rope(),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    })
}

fn rope() -> Value {
    json!({ "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10] })
}

/// The tower that they all have.
pub(crate) fn qwen_tower() -> Value {
    json!({
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_position_embeddings": 2304,
    })
}
