//! A config as a container stores it.

use serde_json::{Value, json};

use super::{Config, FeedForward, Layer};
use crate::families::Family;

impl Config {
    /// The JSON that `family` reads back into this config. For Qwen3.5 as published, it has exactly
    /// the members that version 3 lists.
    pub(crate) fn save(&self, family: &Family) -> Value {
        let kind = |layer: &Layer| layer.delta_net.map_or("full_attention", |_| "linear_attention");
        let mut saved = json!({
            "architectures": [family.class],
            "model_type": family.model_types[0],
            "hidden_size": self.hidden,
            "vocab_size": self.vocab,
            "num_hidden_layers": self.layers.len(),
            "max_position_embeddings": self.max_positions,
            "tie_word_embeddings": self.tied,
            "rms_norm_eps": self.epsilon,
            "layer_types": self.layers.iter().map(kind).collect::<Vec<_>>(),
            "num_attention_heads": self.attention.heads,
            "num_key_value_heads": self.attention.kv_heads,
            "head_dim": self.attention.head_dim,
            "rope_parameters": self.rotation.save(self.attention.head_dim),
        });
        if self.attention.biased {
            saved["attention_bias"] = true.into();
        }
        if let Some(shape) = self.layers.iter().find_map(|layer| layer.delta_net) {
            saved["linear_num_key_heads"] = shape.key_heads.into();
            saved["linear_key_head_dim"] = shape.key_dim.into();
            saved["linear_num_value_heads"] = shape.value_heads.into();
            saved["linear_value_head_dim"] = shape.value_dim.into();
            saved["linear_conv_kernel_dim"] = shape.taps.into();
        }
        self.save_feed_forward(&mut saved);
        saved
    }

    fn save_feed_forward(&self, saved: &mut Value) {
        let mut dense_layers = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            match layer.feed_forward {
                FeedForward::Dense { width, biased } => {
                    dense_layers.push(index);
                    saved["intermediate_size"] = width.into();
                    if biased {
                        saved["mlp_bias"] = true.into();
                    }
                }
                FeedForward::Experts(shape) => {
                    saved["num_experts"] = shape.count.into();
                    saved["num_experts_per_tok"] = shape.chosen.into();
                    saved["moe_intermediate_size"] = shape.width.into();
                    match shape.shared_width {
                        Some(width) => saved["shared_expert_intermediate_size"] = width.into(),
                        None => saved["norm_topk_prob"] = true.into(),
                    }
                }
            }
        }
        if (1..self.layers.len()).contains(&dense_layers.len()) {
            saved["mlp_only_layers"] = dense_layers.into();
        }
    }
}
