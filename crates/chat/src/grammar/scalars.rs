//! The limits on strings and numbers, as far as llguidance can enforce them.

use std::panic::AssertUnwindSafe;

use llguidance::{GrammarBuilder, JsonCompileOptions, panic_utils};
use serde_json::{Value, json};

use super::keywords::{Strictness, UNSUPPORTED};
use super::lark::{ANY_TEXT, either, literal};
use super::matcher;
use super::writer::GrammarWriter;
use crate::Error;
use crate::schema::formats;
use crate::schema::literal::Literal;
use crate::schema::pattern::SchemaPattern;
use crate::schema::types::JsonType;
use crate::schema::validate::{fits, fits_unlisted};
use crate::schema::variant::SchemaVariant;

const INTEGER: &str = "/-?(0|[1-9][0-9]*)/";
/// Its exponent stays within what a 64-bit float holds.
pub(super) const NUMBER: &str =
    r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?[12]?[0-9]{1,2}))?/";
/// The largest float that llguidance can turn into a 64-bit integer and negate.
const WIDEST_BOUND: f64 = (i64::MAX - 1023) as f64;
/// The smallest `multipleOf`, since llguidance works out multiples in 32 bits.
const FINEST_STEP: f64 = 1e-6;
/// A larger limit on a length or count cannot be reached within any context.
pub(super) const MAX_COUNT: usize = 1 << 30;
/// The largest `maxLength` that a grammar enforces on an XML value, since its lexer keeps states
/// for each character that it counts. A strict tool's longer values are checked once they are
/// whole.
const MAX_COUNTED_LENGTH: usize = 4096;
/// The fuel that one trial compilation costs.
const TRIAL_FUEL: usize = 256;

/// A keyword of `part`, as llguidance is to enforce it.
struct ScalarLimit<'a> {
    part: &'a Value,
    keyword: &'static str,
    /// A schema of that one limit, in the form that llguidance takes.
    schema: Value,
}

/// The keywords that bound a number from one side.
struct BoundKeywords {
    inclusive: &'static str,
    exclusive: &'static str,
    /// -1 for the lower bound, and 1 for the upper.
    sign: f64,
}

const BOUNDS: [BoundKeywords; 2] = [
    BoundKeywords { inclusive: "minimum", exclusive: "exclusiveMinimum", sign: -1.0 },
    BoundKeywords { inclusive: "maximum", exclusive: "exclusiveMaximum", sign: 1.0 },
];

impl<'a> GrammarWriter<'a> {
    /// The values that a variant lists and that its other keywords allow.
    pub(super) fn choices(
        &mut self,
        variant: &SchemaVariant<'a>,
    ) -> Result<Option<Vec<&'a Value>>, Error> {
        let Some(listed) = variant.choices() else { return Ok(None) };
        // With only one list, there is no need to look each value up in it again.
        let fits = if variant.lists().count() > 1 { fits } else { fits_unlisted };
        self.with_fuel(|fuel| {
            Some(
                listed.iter().filter(|&value| fits(&Literal::from(value), variant, fuel)).collect(),
            )
        })
    }

    pub(super) fn json_number(
        &mut self,
        variant: &SchemaVariant<'a>,
        json_type: JsonType,
    ) -> Result<Option<String>, Error> {
        let is_integer = json_type == JsonType::Integer;
        let type_name = if is_integer { "integer" } else { "number" };
        let limits = self.number_limits(variant)?;
        let Some(limits) = self.enforceable(type_name, limits)? else { return Ok(None) };
        if limits.is_empty() {
            let any = if is_integer { INTEGER } else { NUMBER };
            return Ok(Some(self.rules.lexeme(any.into())));
        }
        Ok(Some(self.json_rule(schema_of(type_name, &limits))))
    }

    pub(super) fn json_string(
        &mut self,
        variant: &SchemaVariant<'a>,
    ) -> Result<Option<String>, Error> {
        let limits = self.string_limits(variant)?;
        let Some(limits) = self.enforceable("string", limits)? else { return Ok(None) };
        Ok(Some(self.json_rule(schema_of("string", &limits))))
    }

    /// A rule for a schema that llguidance compiles itself.
    pub(super) fn json_rule(&mut self, mut schema: Value) -> String {
        // Free white space would let a model fill its whole output with it.
        schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
        self.rules.rule(format!("%json {schema}"))
    }

    /// A regular expression for the strings of these variants, without quotes or escapes.
    pub(super) fn bare_strings(
        &mut self,
        variants: &[SchemaVariant<'a>],
    ) -> Result<Option<String>, Error> {
        let mut alternatives = Vec::new();
        for variant in variants.iter().filter(|variant| variant.has_type(JsonType::String)) {
            if let Some(choices) = self.choices(variant)? {
                alternatives.extend(choices.into_iter().filter_map(Value::as_str).map(literal));
                continue;
            }
            let mut limits = self.string_limits(variant)?;
            limits.retain(|limit| {
                limit.schema["maxLength"]
                    .as_u64()
                    .is_none_or(|max| max <= MAX_COUNTED_LENGTH as u64)
            });
            let Some(limits) = self.enforceable("string", limits)? else { continue };
            let regexes: Vec<_> = limits.iter().map(ScalarLimit::regex).collect();
            alternatives.push(if regexes.is_empty() {
                ANY_TEXT.into()
            } else {
                regexes.join(" & ")
            });
        }
        if alternatives.iter().any(|alternative| alternative == ANY_TEXT) {
            return Ok(Some(ANY_TEXT.into()));
        }
        Ok(either(alternatives))
    }

    /// A regular expression for the keys that one of a part's `patternProperties` matches.
    pub(super) fn key_pattern(&mut self, part: &'a Value, source: &str) -> Result<String, Error> {
        let pattern = self.pattern(part, "patternProperties", source)?;
        let limits =
            pattern.map(|pattern| ScalarLimit::pattern(part, "patternProperties", &pattern));
        let limits = self.enforceable("string", limits.into_iter().collect())?;
        Ok(limits
            .and_then(|mut limits| limits.pop())
            .map_or(ANY_TEXT.into(), |limit| limit.regex()))
    }

    /// Translates a pattern, and reports it if it is malformed or cannot be enforced exactly.
    fn pattern(
        &self,
        part: &Value,
        keyword: &str,
        source: &str,
    ) -> Result<Option<SchemaPattern>, Error> {
        let pattern = SchemaPattern::new(source);
        match &pattern {
            None => self.keywords.malformed(part, keyword, "is no regular expression")?,
            Some(SchemaPattern { exact: false, .. }) => {
                let reason = "uses a look-around, word boundary, back-reference or mode";
                self.keywords.unenforced(
                    part,
                    keyword,
                    &format!("{reason}, which {UNSUPPORTED}"),
                )?;
            }
            Some(_) => {}
        }
        Ok(pattern)
    }

    fn string_limits(&self, variant: &SchemaVariant<'a>) -> Result<Vec<ScalarLimit<'a>>, Error> {
        let strict = self.keywords.strictness == Strictness::Strict;
        let mut limits = Vec::new();
        for &part in &variant.parts {
            for keyword in ["minLength", "maxLength"] {
                let Some(length) = part[keyword].as_f64() else { continue };
                let length = length as usize;
                if keyword == "minLength" || length < MAX_COUNT {
                    limits.push(ScalarLimit { part, keyword, schema: json!({ keyword: length }) });
                }
            }
            let pattern = match part["pattern"].as_str() {
                Some(source) => self.pattern(part, "pattern", source)?,
                None => None,
            };
            limits.extend(
                pattern.iter().map(|pattern| ScalarLimit::pattern(part, "pattern", pattern)),
            );
            // Where zod writes both `pattern` and `format`, it checks only the pattern.
            if strict || pattern.is_none_or(|pattern| !pattern.exact) {
                let source =
                    part["format"].as_str().and_then(|name| formats::pattern(name, strict));
                let format = source.and_then(|source| SchemaPattern::new(&source));
                limits.extend(format.map(|format| ScalarLimit::pattern(part, "format", &format)));
            }
        }
        Ok(limits)
    }

    fn number_limits(&self, variant: &SchemaVariant<'a>) -> Result<Vec<ScalarLimit<'a>>, Error> {
        let mut limits = Vec::new();
        for &part in &variant.parts {
            for BoundKeywords { inclusive, exclusive, sign } in BOUNDS {
                for keyword in [inclusive, exclusive] {
                    // In JSON Schema's draft 4, `true` makes the other keyword's bound exclusive.
                    let bound =
                        if part[keyword] == true { &part[inclusive] } else { &part[keyword] };
                    let schema = match bound.as_f64() {
                        Some(bound) if bound * sign < WIDEST_BOUND => json!({ keyword: bound }),
                        // The bound is too wide for llguidance. Values within a narrower one still
                        // follow the schema.
                        Some(_) if self.keywords.strictness == Strictness::Strict => {
                            json!({ inclusive: sign * WIDEST_BOUND })
                        }
                        _ => continue,
                    };
                    limits.push(ScalarLimit { part, keyword, schema });
                }
            }
            match part["multipleOf"].as_f64() {
                Some(step) if step < FINEST_STEP => {
                    self.keywords.unenforced(part, "multipleOf", "is too fine")?
                }
                Some(step) => {
                    let schema = json!({ "multipleOf": step });
                    limits.push(ScalarLimit { part, keyword: "multipleOf", schema });
                }
                None => {}
            }
        }
        Ok(limits)
    }

    /// As many of `limits` as llguidance can compile together, or `None` if no value is within
    /// them.
    fn enforceable(
        &mut self,
        type_name: &str,
        limits: Vec<ScalarLimit<'a>>,
    ) -> Result<Option<Vec<ScalarLimit<'a>>>, Error> {
        if self.keywords.strictness == Strictness::Outline {
            return Ok(Some(Vec::new()));
        }
        if limits.is_empty() || self.trial(schema_of(type_name, &limits))?.is_ok() {
            return Ok(Some(limits));
        }
        // Adds them one at a time, to find those at fault.
        let mut kept = Vec::new();
        for limit in limits {
            let ScalarLimit { part, keyword, .. } = limit;
            kept.push(limit);
            let Err(reason) = self.trial(schema_of(type_name, &kept))? else { continue };
            if !reason.contains("Unsatisfiable") {
                self.keywords.unenforced(
                    part,
                    keyword,
                    "is too complex or too large to compile",
                )?;
                kept.pop();
            } else if keyword == "pattern" && self.keywords.strictness != Strictness::Strict {
                // zod 3 lists the patterns of which one must match as though all had to.
                kept.retain(|limit| limit.keyword != "pattern");
            } else {
                return Ok(None);
            }
        }
        Ok(Some(kept))
    }

    /// Has llguidance compile a schema, only to learn whether it can. The inner error is its reason
    /// why not.
    fn trial(&mut self, schema: Value) -> Result<Result<(), String>, Error> {
        let key = schema.to_string();
        self.spend(key.len() / 16)?;
        if let Some(known) = self.trials.get(&key) {
            return Ok(known.clone());
        }
        self.spend(TRIAL_FUEL)?;
        let builder = GrammarBuilder::new(None, matcher::limits());
        let compile =
            || JsonCompileOptions::default().json_to_llg(builder, schema)?.builder.check_limits();
        let result =
            panic_utils::catch_unwind(AssertUnwindSafe(compile)).map_err(|e| e.to_string());
        self.trials.insert(key, result.clone());
        Ok(result)
    }
}

impl<'a> ScalarLimit<'a> {
    fn pattern(part: &'a Value, keyword: &'static str, pattern: &SchemaPattern) -> Self {
        Self { part, keyword, schema: json!({ "pattern": format!("^{}$", pattern.whole) }) }
    }

    /// A string's limit as a regular expression.
    fn regex(&self) -> String {
        match (self.keyword, &self.schema[self.keyword]) {
            ("minLength", min) => format!("/(?s:.{{{min},}})/"),
            ("maxLength", max) => format!("/(?s:.{{0,{max}}})/"),
            _ => format!("/{}/", self.schema["pattern"].as_str().unwrap_or_default()),
        }
    }
}

fn schema_of(type_name: &str, limits: &[ScalarLimit<'_>]) -> Value {
    json!({ "type": type_name, "allOf": limits.iter().map(|limit| &limit.schema).collect::<Vec<_>>() })
}
