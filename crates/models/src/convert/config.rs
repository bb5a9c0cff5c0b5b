//! The config that a `.ninfer` file stores: its source's own, without the members that say nothing.
//!
//! Version 3 lists the members of a Qwen3.5 config and allows no others, and a config may have only
//! 32 KiB. So a member that is not listed is left out, if the family reads the same model without
//! it. Nothing that the family reads can be lost, and a new member needs no change here.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::config::ConfigFields;
use crate::decoder::Decoder;
use crate::towers::VisionEncoder;

/// Version 3's members. Those of the feed-forward have no defaults, so they stay without a mention.
const TEXT_MEMBERS: &[&str] = &[
    "architectures",
    "model_type",
    "hidden_size",
    "vocab_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "tie_word_embeddings",
    "rms_norm_eps",
    "layer_types",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rope_parameters",
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
];
const ROPE_MEMBERS: &[&str] = &["rope_theta", "partial_rotary_factor", "mrope_section"];
const TOWER_MEMBERS: &[&str] = &[
    "model_type",
    "depth",
    "num_heads",
    "temporal_patch_size",
    "spatial_merge_size",
    "num_position_embeddings",
    "hidden_size",
    "intermediate_size",
    "patch_size",
];

pub(super) fn of_text(decoder: &Decoder) -> Value {
    let family = decoder.family;
    let mut config = decoder.json.clone();
    // The source may have said these outside its text config, or through its tensors.
    config["architectures"] = json!([family.class]);
    config["model_type"] = family.model_types[0].into();
    config["tie_word_embeddings"] = decoder.config.tied.into();

    let means_the_same = |config: &Value| {
        let read = (family.read_config)(ConfigFields::new(Path::new(""), config));
        read.is_ok_and(|read| read == decoder.config)
    };
    trim(&mut config, "", TEXT_MEMBERS, &means_the_same);
    trim(&mut config, "/rope_parameters", ROPE_MEMBERS, &means_the_same);
    config
}

pub(super) fn of_tower(encoder: &VisionEncoder) -> Value {
    let mut config = encoder.json.clone();
    config["model_type"] = encoder.family.model_type.into();

    let means_the_same = |config: &Value| {
        let fields = ConfigFields::new(Path::new(""), config);
        let read = (encoder.family.read_config)(fields, encoder.config.output);
        read.is_ok_and(|read| read == encoder.config)
    };
    trim(&mut config, "", TOWER_MEMBERS, &means_the_same);
    config
}

/// Trims the object at the JSON pointer `at`, if there is one. Its `listed` members come first, and
/// then by name the others that are needed.
fn trim(config: &mut Value, at: &str, listed: &[&str], means_the_same: &dyn Fn(&Value) -> bool) {
    let Some(object) = config.pointer(at).and_then(Value::as_object) else { return };
    let mut others: Vec<String> =
        object.keys().filter(|key| !listed.contains(&key.as_str())).cloned().collect();
    others.sort();

    for key in &others {
        let value = members(config, at).remove(key);
        if !means_the_same(config) {
            members(config, at).extend(value.map(|value| (key.clone(), value)));
        }
    }

    let mut kept = std::mem::take(members(config, at));
    for key in listed.iter().copied().chain(others.iter().map(String::as_str)) {
        members(config, at).extend(kept.remove_entry(key));
    }
}

fn members<'a>(config: &'a mut Value, at: &str) -> &'a mut Map<String, Value> {
    config.pointer_mut(at).and_then(Value::as_object_mut).expect("`trim` has found the object")
}
