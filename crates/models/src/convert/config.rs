//! The config that a `.ninfer` file stores: the members that its family read from the source, with
//! the values in force. So a new member needs no change here.
//!
//! Version 3 lists the members of a Qwen3.5 config, requires them, and allows no others. A member
//! that is not listed is therefore stored only if the model would differ without it.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::Error;
use crate::config::ConfigFields;
use crate::decoder::Decoder;
use crate::towers::TowerModel;

/// Version 3's members. A model has those that its family reads.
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
    "intermediate_size",
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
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

pub(super) fn of_text(path: &Path, decoder: &Decoder) -> Result<Value, Error> {
    let family = decoder.family;
    let mut config = ConfigFields::new(path, &decoder.json).members_read(family.read_config)?;
    // The source may have said these outside its text config, or through its tensors.
    config["architectures"] = json!([family.class]);
    config["model_type"] = family.model_types[0].into();
    config["tie_word_embeddings"] = decoder.config.tied.into();

    let means_the_same = |config: &Value| {
        let read = (family.read_config)(ConfigFields::new(path, config));
        read.is_ok_and(|read| read == decoder.config)
    };
    trim(&mut config, "", TEXT_MEMBERS, &means_the_same);
    trim(&mut config, "/rope_parameters", ROPE_MEMBERS, &means_the_same);
    if means_the_same(&config) { Ok(config) } else { Err(not_storable(path)) }
}

pub(super) fn of_tower(encoder: &TowerModel) -> Result<Value, Error> {
    let path = &encoder.origin.path;
    let read_config =
        |fields: ConfigFields<'_>| (encoder.family.read_config)(fields, encoder.config.output);
    let mut config = ConfigFields::new(path, &encoder.json).members_read(read_config)?;
    config["model_type"] = encoder.family.model_type.into();

    let means_the_same = |config: &Value| {
        read_config(ConfigFields::new(path, config)).is_ok_and(|read| read == encoder.config)
    };
    trim(&mut config, "", TOWER_MEMBERS, &means_the_same);
    if means_the_same(&config) { Ok(config) } else { Err(not_storable(path)) }
}

fn not_storable(path: &Path) -> Error {
    let reason =
        "a .ninfer file cannot hold its config without changing the model; run it from this source";
    Error::model(path, reason)
}

/// Trims the object at the JSON pointer `at`, if there is one. Its `listed` members come first, and
/// then the others that are needed.
///
/// This reads the config again for each of the others. They are few however large the source's
/// config is, since the family asked for each by name.
fn trim(config: &mut Value, at: &str, listed: &[&str], means_the_same: &dyn Fn(&Value) -> bool) {
    let Some(object) = config.pointer(at).and_then(Value::as_object) else { return };
    let others: Vec<String> =
        object.keys().filter(|key| !listed.contains(&key.as_str())).cloned().collect();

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::published;

    fn decoder(json: &Value) -> Decoder {
        Decoder::read(ConfigFields::new(Path::new("model"), json)).unwrap()
    }

    /// The suite cannot convert a file of version 1 or 2, which has at least 16 GB of tensors.
    #[test]
    fn the_models_of_versions_1_and_2_get_the_members_of_version_3() {
        let models = [
            (published::qwen_27b(), "Qwen3_5ForCausalLM", 16),
            (published::qwen_35b_a3b(), "Qwen3_5MoeForCausalLM", 10),
        ];
        for (source, class, periods) in models {
            let period =
                ["linear_attention", "linear_attention", "linear_attention", "full_attention"];
            let mut expected = source.clone();
            expected.as_object_mut().unwrap().remove("full_attention_interval");
            expected["layer_types"] = period.repeat(periods).into();
            expected["architectures"] = json!([class]);
            expected["tie_word_embeddings"] = false.into();
            expected["rms_norm_eps"] = 1e-6_f32.into();
            assert_eq!(of_text(Path::new("model"), &decoder(&source)).unwrap(), expected);
        }
    }

    #[test]
    fn a_config_that_reads_back_as_another_model_is_refused() {
        let mut decoder = decoder(&published::qwen_27b());
        decoder.config.norm_epsilon *= 2.0;
        let error = of_text(Path::new("model"), &decoder).unwrap_err();
        assert!(error.to_string().contains("without changing the model"), "{error}");
    }
}
