//! Keywords that a grammar cannot enforce, and the refusals that name them.

use serde_json::Value;

use super::writer::{Rigour, Writer};
use crate::Error;
use crate::tools::schema::{ASSERTIONS, Kind, Shape, is_dangling};

pub(super) const UNSUPPORTED: &str = "is not supported";

impl<'a> Writer<'a> {
    /// Checks the keywords that no other method looks at, and the form of those that they do.
    pub(super) fn check_keywords(&self, shape: &Shape<'a>) -> Result<(), Error> {
        for &part in &shape.parts {
            if is_dangling(self.root, part) {
                if part["$ref"].as_str().is_some_and(|target| target.starts_with('#')) {
                    self.pass_over(part, "$ref", "leads nowhere")?;
                } else {
                    self.malformed(part, "$ref", "must start with #")?;
                }
            }
            for (keyword, kind) in ASSERTIONS {
                let Some(value) = part.get(keyword) else { continue };
                if kind.is_some_and(|kind| !shape.has_type(kind)) {
                    continue;
                }
                if !is_well_formed(keyword, value) {
                    self.malformed(part, keyword, "has a value that JSON Schema does not allow")?;
                } else if is_unsupported(keyword, value, part) {
                    self.pass_over(part, keyword, UNSUPPORTED)?;
                }
            }
        }
        Ok(())
    }

    /// A keyword of `part` is left unenforced, which a strict schema does not allow.
    pub(super) fn pass_over(&self, part: &Value, keyword: &str, reason: &str) -> Result<(), Error> {
        if self.rigour == Rigour::Strict {
            Err(self.refusal(part, keyword, reason))
        } else {
            Ok(())
        }
    }

    pub(super) fn malformed(&self, part: &Value, keyword: &str, reason: &str) -> Result<(), Error> {
        match self.rigour {
            Rigour::Strict | Rigour::WellFormed => Err(self.refusal(part, keyword, reason)),
            Rigour::Lenient | Rigour::Outline => Ok(()),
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
        "type" => Kind::named_by(value).is_some(),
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

fn is_unsupported(keyword: &str, value: &Value, part: &Value) -> bool {
    match keyword {
        _ if value.is_null() => false,
        "uniqueItems" => *value == true && part["maxItems"].as_u64().is_none_or(|most| most > 1),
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
            items.iter().enumerate().find_map(|(at, it)| through(&at.to_string(), it))
        }
        Value::Object(members) => members.iter().find_map(|(key, it)| through(key, it)),
        _ => None,
    }
}
