//! The JSON files that come with a model.

use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;

/// The JSON object in `bytes`, which were read from `path`.
pub(crate) fn parse_object(path: &Path, bytes: &[u8]) -> Result<Value, Error> {
    let object = serde_json::from_slice::<Map<String, Value>>(without_bom(bytes));
    object.map(Value::from).map_err(|error| {
        let reason = format!(
            "it is not a JSON object (line {}, column {}); correct it, or get the model again",
            error.line(),
            error.column()
        );
        Error::model(path, reason)
    })
}

/// Editors on Windows put a byte order mark before the text.
pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
