//! Gives an argument the type that its schema asks for.

use serde_json::Value;

/// Schemas that one question may look at, since references can loop or multiply.
const MOST_VISITS: usize = 256;

/// One argument's schema, and the tool's, in which references are looked up.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a> {
    root: &'a Value,
    schema: &'a Value,
}

impl<'a> Argument<'a> {
    pub(crate) fn new(root: &'a Value, key: &str) -> Self {
        let object = resolved(root, root);
        let unions = ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| object[key].as_array());
        let mut objects = std::iter::once(object).chain(unions.flatten());
        let declared = objects.find_map(|object| resolved(root, object)["properties"].get(key));
        Self { root, schema: declared.unwrap_or(&object["additionalProperties"]) }
    }

    /// The schemas of which a value must follow one.
    pub(crate) fn alternatives(self) -> Vec<&'a Value> {
        let (mut unvisited, mut found) = (vec![self.schema], Vec::new());
        for _ in 0..MOST_VISITS {
            let Some(schema) = unvisited.pop() else { break };
            let schema = resolved(self.root, schema);
            let union = ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].as_array());
            match union {
                Some(members) if schema["type"].is_null() => unvisited.extend(members.iter().rev()),
                _ => found.push(schema),
            }
        }
        found
    }

    fn declares(self, kind: &str) -> bool {
        self.alternatives().into_iter().any(|schema| types(schema).contains(&kind))
    }

    pub(crate) fn admits_strings(self) -> bool {
        self.alternatives().into_iter().any(admits_strings)
    }

    /// Whether every value that begins with `text` is [read](Self::read) as the string that it is.
    pub(crate) fn stays_text(self, text: &str) -> bool {
        let may_be_null = ["null", "None"].iter().any(|null| null.starts_with(text.trim()));
        self.admits_strings() && !(may_be_null && self.declares("null"))
    }

    /// The value that the model meant by `text`, or none if it left the argument empty.
    pub(crate) fn read(self, text: &str) -> Option<Value> {
        let word = text.trim();
        // Templates show earlier calls as Python prints them, and models copy that.
        let null = matches!(word, "null" | "None");
        if self.admits_strings() {
            return Some(if null && self.declares("null") { Value::Null } else { text.into() });
        }
        Some(match word {
            "" => return None,
            _ if null => Value::Null,
            _ if word.eq_ignore_ascii_case("true") => true.into(),
            _ if word.eq_ignore_ascii_case("false") => false.into(),
            _ => serde_json::from_str(word).unwrap_or_else(|_| text.into()),
        })
    }

    /// Mends a JSON value that is quoted and should not be, or the reverse.
    pub(crate) fn mend(self, value: Value) -> Value {
        let only_text = |schema| {
            let types = types(schema);
            types.contains(&"string") && types.iter().all(|kind| ["string", "null"].contains(kind))
        };
        match value {
            Value::String(ref text) if !self.admits_strings() => self.read(text).unwrap_or(value),
            Value::String(_) | Value::Null => value,
            _ if self.alternatives().into_iter().all(only_text) => value.to_string().into(),
            _ => value,
        }
    }
}

/// Follows references within the schema.
pub(crate) fn resolved<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
    let target = |schema: &&Value| root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?);
    std::iter::successors(Some(schema), target).take(16).last().unwrap_or(schema)
}

/// The values that a schema lists, if it does.
pub(crate) fn choices(schema: &Value) -> Option<&[Value]> {
    let only = schema.get("const").map(std::slice::from_ref);
    only.or(schema["enum"].as_array().map(Vec::as_slice))
}

pub(crate) fn admits_strings(schema: &Value) -> bool {
    let types = types(schema);
    types.is_empty() || types.contains(&"string")
}

/// The types that a schema names or implies. None means any.
pub(crate) fn types(schema: &Value) -> Vec<&str> {
    let of = |value: &Value| match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    match &schema["type"] {
        Value::String(kind) => vec![kind],
        Value::Array(kinds) => kinds.iter().filter_map(Value::as_str).collect(),
        _ if schema.get("properties").is_some() => vec!["object"],
        _ if schema.get("items").is_some() => vec!["array"],
        _ => choices(schema).unwrap_or_default().iter().map(of).collect(),
    }
}
