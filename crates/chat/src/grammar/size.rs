//! The size of a schema, without the annotations that leave no trace in a grammar.

use serde_json::Value;

use crate::Error;
use crate::tools::schema::ASSERTIONS;

/// The most bytes in one schema or pattern.
const MOST_BYTES: usize = 256 << 10;
const MOST_DEPTH: usize = 64;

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

/// What a piece of a schema is.
#[derive(Clone, Copy)]
enum Role {
    Schema,
    Names,
    Data,
}

/// About how many bytes `schema` has as compact JSON, if it is within the limits.
pub(super) fn measure(schema: &Value) -> Result<usize, Error> {
    let too_deep = || Error::GrammarTooLarge(format!("more than {MOST_DEPTH} levels"));
    let bytes = bytes(schema, Role::Schema, 0).ok_or_else(too_deep)?;
    check_bytes(bytes)?;
    Ok(bytes)
}

pub(super) fn check_bytes(bytes: usize) -> Result<(), Error> {
    if bytes > MOST_BYTES {
        return Err(Error::GrammarTooLarge(format!("{bytes} bytes, past {MOST_BYTES}")));
    }
    Ok(())
}

/// `None` if it is too deep.
fn bytes(value: &Value, role: Role, depth: usize) -> Option<usize> {
    let mut sum = 1;
    match value {
        Value::Array(_) | Value::Object(_) if depth == MOST_DEPTH => return None,
        Value::Array(items) => {
            for item in items {
                sum += bytes(item, role, depth + 1)? + 1;
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                let Some(role) = role_of(key, role) else { continue };
                sum += key.len() + bytes(member, role, depth + 1)? + r#""":,"#.len();
            }
        }
        _ => sum = value.to_string().len(),
    }
    Some(sum)
}

/// `None` for an annotation.
fn role_of(key: &str, outer: Role) -> Option<Role> {
    match outer {
        Role::Data => Some(Role::Data),
        Role::Names => Some(Role::Schema),
        Role::Schema if BY_NAME.contains(&key) => Some(Role::Names),
        Role::Schema if NESTING.contains(&key) => Some(Role::Schema),
        Role::Schema => ASSERTIONS.iter().any(|(name, _)| *name == key).then_some(Role::Data),
    }
}
