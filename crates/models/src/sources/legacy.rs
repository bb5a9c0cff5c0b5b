//! `.ninfer` versions 1 and 2. They name a published model in place of a config, and name a fused
//! tensor after its members. No such file is written any more, so nothing here grows.

use std::path::Path;

use serde_json::Value;

use crate::config::{DecoderConfig, FeedForwardConfig, LayerConfig, MixerConfig};
use crate::draft::ProposalNames;
use crate::error::quoted;
use crate::weight::{Location, Scope, Submodel, WeightSpec};
use crate::{Error, published};

pub(super) const PROPOSAL_NAMES: ProposalNames =
    ProposalNames { head: "text/draft_head", ids: "text/draft_head_token_ids" };

pub(super) fn config(path: &Path, model_id: &str) -> Result<Value, Error> {
    match model_id {
        "qwen3.6-27b" | "qwen3.8-27b" => Ok(published::qwen_27b()),
        "qwen3.6-35b-a3b" => Ok(published::qwen_35b_a3b()),
        other => {
            let reason = format!(
                "files before version 3 have no config, and the shape of {} is not known; convert its checkpoint with `ninfer convert`",
                quoted(other)
            );
            Err(Error::model(path, reason))
        }
    }
}

pub(super) fn prefix(scope: Scope) -> String {
    scope.ninfer_prefix().replace("mtp/layers/0/", "mtp/layer/")
}

/// Where such a file may have a weight, going by its name in version 3.
pub(super) fn locations(spec: &WeightSpec, config: &DecoderConfig) -> Vec<Location> {
    let layer = match (spec.scope.submodel, spec.scope.layer) {
        (Submodel::Vision, _) => return vec![tower_location(spec)],
        (Submodel::Text, Some(index)) => config.layers.get(index),
        (Submodel::Mtp, Some(_)) => config.mtp_layer.as_ref(),
        (_, None) => None,
    };
    let mut locations = Vec::new();
    // Routed experts are never stored under their version 3 names.
    if spec.experts.is_none() {
        locations.push(spec.ninfer.as_str().into());
    }
    for fusion in layer.map(fusions).unwrap_or_default() {
        if let Some(part) = fusion.members.iter().position(|member| member.name == spec.ninfer) {
            let runs: Vec<_> = fusion.members.iter().map(|member| member.rows).collect();
            locations.push(Location::fused(fusion.name, &runs, part));
        }
    }
    locations
}

/// A tensor that holds several of version 3's weights, or one under another name.
struct Fusion {
    name: &'static str,
    members: Vec<FusionMember>,
}

#[derive(Clone, Copy)]
struct FusionMember {
    /// Its name in version 3.
    name: &'static str,
    /// The length of its [run](crate::weight::Arrangement::Fused).
    rows: usize,
}

fn fusions(layer: &LayerConfig) -> Vec<Fusion> {
    let member = |name, rows| FusionMember { name, rows };
    let mut fusions = Vec::new();
    let mut add = |name, members: &[FusionMember]| {
        fusions.push(Fusion { name, members: members.to_vec() });
    };
    match &layer.mixer {
        MixerConfig::Attention(config) => {
            let query = member("attention/query", config.query_width());
            let key = member("attention/key", config.kv_width());
            let gate = member("attention/gate", config.query_width());
            let value = member("attention/value", config.kv_width());
            add("attention/query_key", &[query, key]);
            add("attention/gate_value", &[gate, value]);
            add("attention/query_key_gate_value", &[query, key, gate, value]);
        }
        MixerConfig::DeltaNet(config) => {
            let query = member("gdn/query", config.key_width());
            let key = member("gdn/key", config.key_width());
            let value = member("gdn/value", config.value_width());
            let z = member("gdn/z", config.value_width());
            let a = member("gdn/a_projection", config.value_heads);
            let b = member("gdn/b_projection", config.value_heads);
            add("gdn/query_key", &[query, key]);
            add("gdn/value_z", &[value, z]);
            add("gdn/query_key_value_z", &[query, key, value, z]);
            add("gdn/a_b_projection", &[a, b]);
        }
    }
    match &layer.feed_forward {
        FeedForwardConfig::Dense(config) => {
            add("mlp/gate_up", &[member("mlp/gate", config.width), member("mlp/up", config.width)]);
        }
        FeedForwardConfig::Experts(config) => {
            let router = member("moe/router", config.count);
            add("moe/router_shared_gate", &[router, member("moe/shared_score", 1)]);

            let gate = member("moe/experts/*/gate", config.width);
            let up = member("moe/experts/*/up", config.width);
            add("moe/routed_gate_up", &[gate, up]);
            add("moe/routed_down", &[member("moe/experts/*/down", config.count * layer.hidden)]);

            let shared_width = config.shared_width.unwrap_or_default();
            let gate = member("moe/shared/gate", shared_width);
            let up = member("moe/shared/up", shared_width);
            add("moe/shared_gate_up", &[gate, up]);
            add("moe/shared_down", &[member("moe/shared/down", layer.hidden)]);
        }
    }
    fusions
}

fn tower_location(spec: &WeightSpec) -> Location {
    let name = spec.ninfer.as_str();
    for (part, member) in ["attention/query", "attention/key", "attention/value"].iter().enumerate()
    {
        // What follows is `_bias`, or nothing.
        if let Some(suffix) = name.strip_prefix(member) {
            return Location::fused(format!("attention/qkv{suffix}"), &[spec.rows; 3], part);
        }
    }
    // `norm1_weight` was `norm1/weight`.
    if name.contains("norm") { name.replace('_', "/").as_str().into() } else { name.into() }
}
