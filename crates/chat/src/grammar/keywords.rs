//! Keywords that a grammar cannot enforce, and the refusals that name them.

use serde_json::Value;

use crate::Error;
use crate::schema::types::{ASSERTIONS, JsonType};
use crate::schema::variant::{SchemaVariant, is_dangling};

pub(super) const UNSUPPORTED: &str = "is not supported";

/// What becomes of a keyword that cannot be enforced.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Strictness {
    /// It is refused.
    Strict,
    /// It is ignored, unless it is malformed.
    WellFormed,
    /// It is ignored.
    Lenient,
    /// It is ignored, and so are all limits on strings and numbers.
    Outline,
}

/// Decides which of a schema's faults are refused, and words the refusals.
pub(super) struct KeywordCheck<'a> {
    /// The whole schema, from which a refusal gives the path.
    pub(super) root: &'a Value,
    pub(super) strictness: Strictness,
}

impl KeywordCheck<'_> {
    /// Looks for references that lead nowhere, and for keywords that are malformed or never
    /// supported.
    pub(super) fn check(&self, variant: &SchemaVariant<'_>) -> Result<(), Error> {
        for &part in &variant.parts {
            if is_dangling(self.root, part) {
                if part["$ref"].as_str().is_some_and(|target| target.starts_with('#')) {
                    self.unenforced(part, "$ref", "leads nowhere")?;
                } else {
                    self.malformed(part, "$ref", "must start with #")?;
                }
            }
            for (keyword, json_type) in ASSERTIONS {
                let Some(value) = part.get(keyword) else { continue };
                if json_type.is_some_and(|json_type| !variant.has_type(json_type)) {
                    continue;
                }
                if !is_well_formed(keyword, value) {
                    self.malformed(part, keyword, "has a value that JSON Schema does not allow")?;
                } else if is_unsupported(keyword, value, part) {
                    self.unenforced(part, keyword, UNSUPPORTED)?;
                }
            }
        }
        Ok(())
    }

    /// Reports a keyword of `part` that will not be enforced. Only a strict schema is refused for
    /// it.
    pub(super) fn unenforced(
        &self,
        part: &Value,
        keyword: &str,
        reason: &str,
    ) -> Result<(), Error> {
        if self.strictness == Strictness::Strict {
            Err(self.refusal(part, keyword, reason))
        } else {
            Ok(())
        }
    }

    /// Reports a keyword of `part` whose value is invalid.
    pub(super) fn malformed(&self, part: &Value, keyword: &str, reason: &str) -> Result<(), Error> {
        match self.strictness {
            Strictness::Strict | Strictness::WellFormed => Err(self.refusal(part, keyword, reason)),
            Strictness::Lenient | Strictness::Outline => Ok(()),
        }
    }

    fn refusal(&self, part: &Value, keyword: &str, reason: &str) -> Error {
        let place = pointer(self.root, part).unwrap_or_default();
        Error::Grammar(format!("`{keyword}` at #{place} {reason}"))
    }
}

fn is_well_formed(keyword: &str, value: &Value) -> bool {
    match keyword {
        // Some clients write null for a keyword that they do not use.
        _ if value.is_null() => true,
        "type" => JsonType::named_by(value).is_some(),
        "enum" | "prefixItems" => value.is_array(),
        "properties" | "patternProperties" => value.is_object(),
        "required" => value.as_array().is_some_and(|keys| keys.iter().all(Value::is_string)),
        "pattern" => value.is_string(),
        "minimum" | "maximum" => value.is_number(),
        "multipleOf" => value.as_f64().is_some_and(|step| step > 0.0),
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
            value.as_f64().is_some_and(|count| count >= 0.0)
        }
        _ => true,
    }
}

/// Whether the keyword rules out some value, in a way that no grammar here enforces.
fn is_unsupported(keyword: &str, value: &Value, part: &Value) -> bool {
    match keyword {
        _ if value.is_null() => false,
        "uniqueItems" => *value == true && part["maxItems"].as_u64().is_none_or(|max| max > 1),
        "not" => *value != false,
        "if" => part.get("then").or(part.get("else")).is_some(),
        "dependencies" | "dependentRequired" | "dependentSchemas" => {
            value.as_object().is_none_or(|members| !members.is_empty())
        }
        "contains" | "$dynamicRef" | "$recursiveRef" => true,
        _ => false,
    }
}

/// The JSON pointer that leads from `outer` to this very `part`.
fn pointer(outer: &Value, part: &Value) -> Option<String> {
    let through = |step: &str, inner| {
        let rest = pointer(inner, part)?;
        Some(format!("/{}{rest}", step.replace('~', "~0").replace('/', "~1")))
    };
    match outer {
        _ if std::ptr::eq(outer, part) => Some(String::new()),
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(at, item)| through(&at.to_string(), item))
        }
        Value::Object(members) => members.iter().find_map(|(key, member)| through(key, member)),
        _ => None,
    }
}
