//! The tokenizer's and the processor's files, as a `.ninfer` file holds them.

use std::collections::{BTreeMap, BTreeSet};

use ninfer_chat::Resources;
use ninfer_weights::Blob;
use serde_json::{Map, Value};

use crate::json::without_bom;

const GENERATION: &str = "generation_config.json";

pub(super) fn to_blobs(resources: Resources) -> BTreeMap<String, Blob> {
    resources.into_iter().map(|(name, bytes)| (name, bytes.into())).collect()
}

/// A container has no `config.json`, so any stop ids that only it names move to
/// `generation_config.json`.
pub(super) fn without_config(mut resources: Resources) -> Resources {
    let parse = |bytes: &Vec<u8>| serde_json::from_slice::<Map<_, _>>(without_bom(bytes)).ok();
    let config = Value::from(resources.remove("config.json").as_ref().and_then(parse));
    let mut generation = Value::from(resources.get(GENERATION).and_then(parse));
    let all: BTreeSet<_> =
        [&generation, &config, &config["text_config"]].into_iter().flat_map(stop_ids).collect();
    if all != stop_ids(&generation) {
        generation["eos_token_id"] = all.into_iter().collect();
        resources.insert(GENERATION.into(), generation.to_string().into());
    }
    resources
}

/// `eos_token_id` may be one id or a list.
fn stop_ids(settings: &Value) -> BTreeSet<u64> {
    let ids = &settings["eos_token_id"];
    let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
    ids.iter().filter_map(Value::as_u64).collect()
}
