//! The size of a schema, without the annotations that leave no trace in a grammar.

use serde_json::Value;

use crate::Error;
use crate::schema::types::ASSERTIONS;

/// The most bytes in one schema or pattern.
const MAX_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 64;

/// Keywords whose values give a schema for each of some names.
const BY_NAME: [&str; 5] =
    ["properties", "patternProperties", "$defs", "definitions", "dependentSchemas"];
/// Keywords whose values are a schema, or a list of them.
const NESTING: [&str; 14] = [
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "$ref",
];

/// What a value within a schema is, which decides whether its keys are keywords.
#[derive(Clone, Copy)]
enum SchemaNode {
    Schema,
    /// A map from names to schemas, as under `properties`.
    Names,
    /// A plain value, as under `const`.
    Data,
}

/// About how many bytes `schema` has as compact JSON, if it is within the limits.
pub(super) fn measure(schema: &Value) -> Result<usize, Error> {
    let too_deep = || Error::GrammarTooLarge(format!("more than {MAX_DEPTH} levels"));
    let bytes = bytes(schema, SchemaNode::Schema, 0).ok_or_else(too_deep)?;
    check_bytes(bytes)?;
    Ok(bytes)
}

pub(super) fn check_bytes(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_BYTES {
        return Err(Error::GrammarTooLarge(format!("{bytes} bytes, past {MAX_BYTES}")));
    }
    Ok(())
}

/// The size of `value`, or `None` if it is too deep.
fn bytes(value: &Value, node: SchemaNode, depth: usize) -> Option<usize> {
    let mut sum = 1;
    match value {
        Value::Array(_) | Value::Object(_) if depth == MAX_DEPTH => return None,
        Value::Array(items) => {
            for item in items {
                sum += bytes(item, node, depth + 1)? + 1;
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                let Some(node) = node_under(key, node) else { continue };
                sum += key.len() + bytes(member, node, depth + 1)? + r#""":,"#.len();
            }
        }
        _ => sum = value.to_string().len(),
    }
    Some(sum)
}

/// What the value under `key` is, or `None` if it is an annotation.
fn node_under(key: &str, outer: SchemaNode) -> Option<SchemaNode> {
    match outer {
        SchemaNode::Data => Some(SchemaNode::Data),
        SchemaNode::Names => Some(SchemaNode::Schema),
        SchemaNode::Schema if BY_NAME.contains(&key) => Some(SchemaNode::Names),
        SchemaNode::Schema if NESTING.contains(&key) => Some(SchemaNode::Schema),
        SchemaNode::Schema => {
            ASSERTIONS.iter().any(|(name, _)| *name == key).then_some(SchemaNode::Data)
        }
    }
}
