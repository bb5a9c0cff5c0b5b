//! Access to a GGUF file's keys and values.

use ninfer_weights::Gguf;
use ninfer_weights::gguf::MetadataValue;
use serde_json::{Value, json};

use crate::config::limits::MAX_LAYERS;

pub(super) fn text<'a>(gguf: &'a Gguf, key: &str) -> Option<&'a str> {
    gguf.metadata.get(key)?.as_str()
}

/// A JSON object of the metadata whose keys begin with `prefix`, without it.
pub(super) fn keys_under(gguf: &Gguf, prefix: &str) -> Value {
    let own = |(key, value): (&String, &MetadataValue)| {
        Some((key.strip_prefix(prefix)?.to_owned(), to_json(value)))
    };
    gguf.metadata.iter().filter_map(own).collect()
}

fn to_json(value: &MetadataValue) -> Value {
    match value {
        MetadataValue::Bool(flag) => json!(flag),
        MetadataValue::Int(number) => json!(number),
        MetadataValue::Float(number) if number.is_finite() => json!(number),
        // JSON would make it null, which reads as absent.
        MetadataValue::Float(number) => json!(number.to_string()),
        MetadataValue::Text(text) => json!(text),
        // No list that a config needs is nested, or has more than an entry a layer.
        MetadataValue::Array(values) => {
            let flat = values.iter().filter(|value| value.as_array().is_none());
            flat.take(MAX_LAYERS + 1).map(to_json).collect()
        }
    }
}
