//! Which members an object may have.

use std::collections::HashSet;

use serde_json::Value;

use super::lark::{ANY_TEXT, either, literal};
use super::order::Presence;
use super::writer::Writer;
use crate::Error;
use crate::tools::literal::{Literal, escaped};
use crate::tools::schema::{Kind, Schema, Shape};
use crate::tools::validate::follows;

/// Keys in the XML style have no escapes, and lose the spaces and quotes around them.
const XML_KEY: &str = r#"/[^<>"'\s]([^<>\n]*[^<>"'\s])?/"#;
/// Each key has one spelling here, so that none can pass for another.
const JSON_KEY: &str = r#"/([^"\\\x00-\x1f]|\\["\\bfnrt])*/"#;
/// A pattern sees a key as it is written, so the key can have no escapes.
const UNESCAPED_KEY: &str = r#"/[^"\\\x00-\x1f]*/"#;

pub(super) struct Member<'a> {
    /// A regular expression for its key as it is written, without quotes or tag.
    pub(super) key: String,
    pub(super) presence: Presence,
    pub(super) schema: Schema<'a>,
}

/// Where an object stands.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Setting {
    XmlArguments,
    JsonArguments,
    Value,
}

impl<'a> Writer<'a> {
    /// `None` if the object requires a key that it forbids.
    pub(super) fn members(
        &mut self,
        shape: &Shape<'a>,
        setting: Setting,
    ) -> Result<Option<Vec<Member<'a>>>, Error> {
        let spell = |key: &str| {
            literal(&if setting == Setting::XmlArguments { key.into() } else { escaped(key) })
        };
        let is_open = setting == Setting::Value || shape.takes_other_arguments();
        let key_schema = shape.key_schema();
        let mut key_shapes = self.shapes(&key_schema)?;
        key_shapes.retain(|shape| is_open && shape.has_type(Kind::String));

        // Keys that `propertyNames` lists are as good as declared.
        let listed =
            key_shapes.iter().filter_map(Shape::choices).flatten().filter_map(Value::as_str);
        let mut seen = HashSet::new();
        let keys: Vec<_> =
            shape.keys().into_iter().chain(listed).filter(|key| seen.insert(*key)).collect();
        key_shapes.retain(|shape| shape.choices().is_none());

        let required: HashSet<_> = shape.required().collect();
        let mut members = Vec::new();
        for &key in &keys {
            let is_required = required.contains(key);
            if setting == Setting::XmlArguments
                && (key.is_empty() || key.contains(['<', '>', '\n']))
            {
                let part = shape.parts.iter().find(|it| it["properties"].get(key).is_some());
                let reason = format!("has the key {key:?}, which this model's calls cannot spell");
                self.pass_over(part.unwrap_or(&self.root), "properties", &reason)?;
            } else if self
                .with_fuel(|fuel| follows(&Literal::Text(key.into()), &key_schema, fuel))?
            {
                members.push(Member {
                    key: spell(key),
                    presence: if is_required { Presence::Required } else { Presence::Optional },
                    schema: self.with_fuel(|fuel| shape.member(key, fuel))?,
                });
            } else if is_required {
                return Ok(None);
            }
        }
        if let Some(names) = self.bare_strings(&key_shapes)? {
            let declared = either(keys.into_iter().map(spell));
            members.extend(self.other_members(shape, setting, &names, declared)?);
        }
        Ok(Some(members))
    }

    /// One member for the keys that match each pattern alone, and one for those that match none.
    fn other_members(
        &mut self,
        shape: &Shape<'a>,
        setting: Setting,
        names: &str,
        declared: Option<String>,
    ) -> Result<Vec<Member<'a>>, Error> {
        let mut patterns: Vec<(&str, String)> = Vec::new();
        for &part in &shape.parts {
            for (source, _) in part["patternProperties"].as_object().into_iter().flatten() {
                self.spend(patterns.len() * 16)?;
                if patterns.iter().all(|(known, _)| known != source) {
                    patterns.push((source, self.key_pattern(part, source)?));
                }
            }
        }
        let letters = match setting {
            Setting::XmlArguments => XML_KEY,
            _ if patterns.is_empty() && names == ANY_TEXT => JSON_KEY,
            _ => UNESCAPED_KEY,
        };
        let mut members = Vec::new();
        for own in patterns.iter().map(|&(source, _)| Some(source)).chain([None]) {
            let mut terms = vec![letters.to_owned()];
            terms.extend((names != ANY_TEXT).then(|| names.into()));
            terms.extend(declared.iter().map(|keys| format!("~{keys}")));
            for (source, regex) in &patterns {
                terms.push(if own == Some(source) { regex.clone() } else { format!("~{regex}") });
            }
            let key = format!("({})", terms.join(" & "));
            self.spend(key.len() / 16)?;
            let schema = shape.member_where(None, |source| own == Some(source));
            members.push(Member { key, presence: Presence::Repeated, schema });
        }
        Ok(members)
    }
}
