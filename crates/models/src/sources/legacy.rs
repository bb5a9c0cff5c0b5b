//! `.ninfer` versions 1 and 2, which name a published model in place of a config, and name fused
//! tensors after their members.

use std::path::Path;

use ninfer_weights::Matrix;
use serde_json::Value;

use super::shaped::{Shaped, alternate};
use crate::error::quoted;
use crate::parameter::Part::{self, *};
use crate::parameter::Slot;
use crate::{Error, synthetic};

const FUSIONS: [(&str, &[Part]); 11] = [
    ("attention/query_key", &[Query, Key]),
    ("attention/gate_value", &[AttentionGate, Value]),
    ("attention/query_key_gate_value", &[Query, Key, AttentionGate, Value]),
    ("gdn/query_key", &[DeltaQuery, DeltaKey]),
    ("gdn/value_z", &[DeltaValue, DeltaZ]),
    ("gdn/query_key_value_z", &[DeltaQuery, DeltaKey, DeltaValue, DeltaZ]),
    ("gdn/a_b_projection", &[DeltaA, DeltaB]),
    ("mlp/gate_up", &[Gate, Up]),
    ("moe/router_shared_gate", &[Router, SharedScore]),
    ("moe/shared_gate_up", &[SharedGate, SharedUp]),
    ("moe/shared_down", &[SharedDown]),
];

pub(super) const PROPOSAL: [&str; 2] = ["text/draft_head", "text/draft_head_token_ids"];

pub(super) fn config(path: &Path, model_id: &str) -> Result<Value, Error> {
    match model_id {
        "qwen3.6-27b" | "qwen3.8-27b" => Ok(synthetic::shapes::qwen_27b()),
        "qwen3.6-35b-a3b" => Ok(synthetic::shapes::qwen_35b_a3b()),
        other => Err(Error::model(
            path,
            format!(
                "files before version 3 have no config, and the shape of {} is not known; convert its checkpoint with `ninfer convert`",
                quoted(other)
            ),
        )),
    }
}

pub(super) fn find(shaped: &Shaped<'_>, slot: Slot) -> Result<Matrix, Error> {
    let Slot { parameter, rows, cols } = slot;
    let own = parameter.to_string().replace("mtp/layers/0/", "mtp/layer/");
    let beside = |name: &str| own.replace(parameter.part.name(), name);
    match parameter.part {
        ExpertGate | ExpertUp => {
            let both = shaped.get(&beside("moe/routed_gate_up"), &[2 * rows, cols])?;
            Ok(alternate(
                &both,
                rows / shaped.config.stacked(parameter),
                parameter.part == ExpertUp,
            ))
        }
        ExpertDown => shaped.whole(&beside("moe/routed_down"), slot),
        part => {
            let holds = |(name, parts): &(&str, &[Part])| {
                parts.contains(&part) && shaped.tensors.contains(&beside(name))
            };
            match FUSIONS.into_iter().find(holds) {
                Some((name, parts)) => shaped.member(&beside(name), parts, slot),
                None => shaped.whole(&own, slot),
            }
        }
    }
}
