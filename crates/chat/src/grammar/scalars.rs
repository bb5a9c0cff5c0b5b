//! The limits on strings and numbers, as far as llguidance can enforce them.

use std::panic::AssertUnwindSafe;

use llguidance::{GrammarBuilder, JsonCompileOptions, panic_utils};
use serde_json::{Value, json};

use super::keywords::UNSUPPORTED;
use super::lark::{ANY_TEXT, either, literal};
use super::matcher;
use super::writer::{Rigour, Writer};
use crate::Error;
use crate::tools::LONGEST_COUNTED_TEXT;
use crate::tools::formats;
use crate::tools::literal::Literal;
use crate::tools::pattern::Pattern;
use crate::tools::schema::{Kind, Shape};
use crate::tools::validate::{fits, fits_unlisted};

const INTEGER: &str = "/-?(0|[1-9][0-9]*)/";
/// Its exponent stays within what a 64-bit float holds.
pub(super) const NUMBER: &str =
    r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?[12]?[0-9]{1,2}))?/";
/// The largest float that llguidance can turn into a 64-bit integer and negate.
const WIDEST_BOUND: f64 = (i64::MAX - 1023) as f64;
/// It works out multiples in 32 bits.
const FINEST_STEP: f64 = 1e-6;
/// A larger limit on a length or count cannot be reached within any context.
pub(super) const LARGEST_COUNT: usize = 1 << 30;
/// What one trial counts as, in steps.
const TRIAL_FUEL: usize = 256;

/// A keyword of `part`, as llguidance is to enforce it.
struct Limit<'a> {
    part: &'a Value,
    keyword: &'static str,
    schema: Value,
}

impl<'a> Writer<'a> {
    /// The values that a shape lists and that its other keywords allow.
    pub(super) fn choices(&mut self, shape: &Shape<'a>) -> Result<Option<Vec<&'a Value>>, Error> {
        let Some(listed) = shape.choices() else { return Ok(None) };
        let fits = if shape.lists().count() > 1 { fits } else { fits_unlisted };
        self.with_fuel(|fuel| {
            Some(listed.iter().filter(|&it| fits(&Literal::from(it), shape, fuel)).collect())
        })
    }

    pub(super) fn json_number(
        &mut self,
        shape: &Shape<'a>,
        kind: Kind,
    ) -> Result<Option<String>, Error> {
        let (name, plain) =
            if kind == Kind::Integer { ("integer", INTEGER) } else { ("number", NUMBER) };
        let limits = self.number_limits(shape)?;
        Ok(self.enforceable(name, limits)?.map(|limits| match limits[..] {
            [] => self.rules.lexeme(plain.into()),
            _ => self.json_rule(schema_of(name, &limits)),
        }))
    }

    pub(super) fn json_string(&mut self, shape: &Shape<'a>) -> Result<Option<String>, Error> {
        let limits = self.string_limits(shape)?;
        Ok(self.enforceable("string", limits)?.map(|it| self.json_rule(schema_of("string", &it))))
    }

    /// A rule for a schema that llguidance compiles itself.
    pub(super) fn json_rule(&mut self, mut schema: Value) -> String {
        // Free white space would let a model fill its whole output with it.
        schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
        self.rules.rule(format!("%json {schema}"))
    }

    /// A regular expression for the strings of these shapes, without quotes or escapes.
    pub(super) fn bare_strings(&mut self, shapes: &[Shape<'a>]) -> Result<Option<String>, Error> {
        let mut alternatives = Vec::new();
        for shape in shapes.iter().filter(|shape| shape.has_type(Kind::String)) {
            if let Some(choices) = self.choices(shape)? {
                alternatives.extend(choices.into_iter().filter_map(Value::as_str).map(literal));
                continue;
            }
            let mut limits = self.string_limits(shape)?;
            limits
                .retain(|it| it.schema["maxLength"].as_u64() <= Some(LONGEST_COUNTED_TEXT as u64));
            let Some(limits) = self.enforceable("string", limits)? else { continue };
            let regexes: Vec<_> = limits.iter().map(Limit::regex).collect();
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
        let limits = pattern.map(|it| Limit::pattern(part, "patternProperties", &it));
        let limits = self.enforceable("string", limits.into_iter().collect())?;
        Ok(limits.and_then(|mut it| it.pop()).map_or(ANY_TEXT.into(), |limit| limit.regex()))
    }

    fn pattern(&self, part: &Value, keyword: &str, source: &str) -> Result<Option<Pattern>, Error> {
        let pattern = Pattern::new(source);
        match &pattern {
            None => self.malformed(part, keyword, "is no regular expression")?,
            Some(Pattern { exact: false, .. }) => {
                let reason = "uses a look-around, word boundary, back-reference or mode";
                self.pass_over(part, keyword, &format!("{reason}, which {UNSUPPORTED}"))?;
            }
            Some(_) => {}
        }
        Ok(pattern)
    }

    fn string_limits(&self, shape: &Shape<'a>) -> Result<Vec<Limit<'a>>, Error> {
        let strict = self.rigour == Rigour::Strict;
        let mut limits = Vec::new();
        for &part in &shape.parts {
            for keyword in ["minLength", "maxLength"] {
                let length = part[keyword].as_f64().map(|length| length as usize);
                let length = length.filter(|&it| keyword == "minLength" || it < LARGEST_COUNT);
                limits.extend(length.map(|it| Limit {
                    part,
                    keyword,
                    schema: json!({ keyword: it }),
                }));
            }
            let source = part["pattern"].as_str();
            let pattern = source.map(|it| self.pattern(part, "pattern", it)).transpose()?.flatten();
            limits.extend(pattern.iter().map(|pattern| Limit::pattern(part, "pattern", pattern)));
            // Where zod writes both, it checks only the pattern.
            if strict || pattern.is_none_or(|pattern| !pattern.exact) {
                let source =
                    part["format"].as_str().and_then(|name| formats::pattern(name, strict));
                let format = source.and_then(|source| Pattern::new(&source));
                limits.extend(format.map(|format| Limit::pattern(part, "format", &format)));
            }
        }
        Ok(limits)
    }

    fn number_limits(&self, shape: &Shape<'a>) -> Result<Vec<Limit<'a>>, Error> {
        let sides = [("minimum", "exclusiveMinimum", -1.0), ("maximum", "exclusiveMaximum", 1.0)];
        let mut limits = Vec::new();
        for &part in &shape.parts {
            for (inclusive, exclusive, side) in sides {
                for keyword in [inclusive, exclusive] {
                    // In draft 4, `true` makes the other keyword's bound exclusive.
                    let bound =
                        if part[keyword] == true { &part[inclusive] } else { &part[keyword] };
                    let schema = match bound.as_f64() {
                        Some(bound) if bound * side < WIDEST_BOUND => json!({ keyword: bound }),
                        // A narrower range still keeps a strict schema's promise.
                        Some(_) if self.rigour == Rigour::Strict => {
                            json!({ inclusive: side * WIDEST_BOUND })
                        }
                        _ => continue,
                    };
                    limits.push(Limit { part, keyword, schema });
                }
            }
            match part["multipleOf"].as_f64() {
                Some(step) if step < FINEST_STEP => {
                    self.pass_over(part, "multipleOf", "is too fine")?
                }
                Some(step) => {
                    let schema = json!({ "multipleOf": step });
                    limits.push(Limit { part, keyword: "multipleOf", schema });
                }
                None => {}
            }
        }
        Ok(limits)
    }

    /// The limits that compile together, or `None` if no value keeps them.
    fn enforceable(
        &mut self,
        kind: &str,
        limits: Vec<Limit<'a>>,
    ) -> Result<Option<Vec<Limit<'a>>>, Error> {
        if self.rigour == Rigour::Outline {
            return Ok(Some(Vec::new()));
        }
        if limits.is_empty() || self.trial(schema_of(kind, &limits))?.is_ok() {
            return Ok(Some(limits));
        }
        let mut kept = Vec::new();
        for limit in limits {
            let Limit { part, keyword, .. } = limit;
            kept.push(limit);
            let Err(reason) = self.trial(schema_of(kind, &kept))? else { continue };
            if !reason.contains("Unsatisfiable") {
                self.pass_over(part, keyword, "is too complex or too large to compile")?;
                kept.pop();
            } else if keyword == "pattern" && self.rigour != Rigour::Strict {
                // zod 3 lists the patterns of which one must match as though all had to.
                kept.retain(|limit| limit.keyword != "pattern");
            } else {
                return Ok(None);
            }
        }
        Ok(Some(kept))
    }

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

impl<'a> Limit<'a> {
    fn pattern(part: &'a Value, keyword: &'static str, pattern: &Pattern) -> Self {
        Self { part, keyword, schema: json!({ "pattern": format!("^{}$", pattern.whole) }) }
    }

    /// A string's limit as a regular expression.
    fn regex(&self) -> String {
        match (self.keyword, &self.schema[self.keyword]) {
            ("minLength", least) => format!("/(?s:.{{{least},}})/"),
            ("maxLength", most) => format!("/(?s:.{{0,{most}}})/"),
            _ => format!("/{}/", self.schema["pattern"].as_str().unwrap_or_default()),
        }
    }
}

fn schema_of(kind: &str, limits: &[Limit<'_>]) -> Value {
    json!({ "type": kind, "allOf": limits.iter().map(|limit| &limit.schema).collect::<Vec<_>>() })
}
