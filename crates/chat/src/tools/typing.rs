//! Gives a value the type that its schema allows.

use std::collections::HashSet;

use serde_json::Value;

use crate::schema::fuel::QUESTION_FUEL;
use crate::schema::literal::{Literal, integer_digits, is_space};
use crate::schema::types::JsonType;
use crate::schema::validate::fits;
use crate::schema::variant::{Schema, SchemaVariant};

/// What a schema allows in one place.
pub(super) struct AllowedValues<'a> {
    /// A value should fit one of these. Never empty.
    pub(super) variants: Vec<SchemaVariant<'a>>,
}

/// The types of value that a schema admits.
#[derive(Clone, Debug)]
pub(super) struct JsonTypes(Vec<JsonType>);

impl<'a> AllowedValues<'a> {
    /// What a tool's schema allows as the object of all its arguments.
    pub(super) fn arguments(parameters: &'a Value) -> Self {
        let mut fuel = QUESTION_FUEL;
        let variants = Schema::new(parameters).variants(&mut fuel).unwrap_or_default();
        Self::or_any(
            variants.into_iter().filter(|variant| variant.has_type(JsonType::Object)).collect(),
        )
    }

    pub(super) fn only(variant: SchemaVariant<'a>) -> Self {
        Self { variants: vec![variant] }
    }

    /// Where a schema allows nothing, values are read as though it allowed anything.
    fn or_any(variants: Vec<SchemaVariant<'a>>) -> Self {
        if variants.is_empty() { Self::only(SchemaVariant::any()) } else { Self { variants } }
    }

    /// What is allowed as this member of an object.
    pub(super) fn member(&self, key: &str) -> Self {
        self.inside(JsonType::Object, |variant, fuel| variant.member(key, fuel))
    }

    /// What is allowed inside an array or object. `schema` picks the item or member from each
    /// variant.
    fn inside(
        &self,
        json_type: JsonType,
        schema: impl Fn(&SchemaVariant<'a>, &mut usize) -> Schema<'a>,
    ) -> Self {
        let mut fuel = QUESTION_FUEL;
        let mut variants = Vec::new();
        for outer in self.variants.iter().filter(|variant| variant.has_type(json_type)) {
            let inner = schema(outer, &mut fuel).variants(&mut fuel);
            variants.extend(inner.unwrap_or_else(|| vec![SchemaVariant::any()]));
        }
        let mut seen = HashSet::new();
        variants.retain(|variant| seen.insert(variant.identity()));
        Self::or_any(variants)
    }

    pub(super) fn types(&self) -> JsonTypes {
        JsonTypes(JsonType::all().filter(|&json_type| self.admits(json_type)).collect())
    }

    fn admits(&self, json_type: JsonType) -> bool {
        self.variants.iter().any(|variant| variant.admits(json_type))
    }

    pub(super) fn fits(&self, value: &Literal) -> bool {
        let mut fuel = QUESTION_FUEL;
        self.variants.iter().any(|variant| fits(value, variant, &mut fuel))
    }

    /// Whether it admits strings that it does not list.
    pub(super) fn admits_free_text(&self) -> bool {
        self.variants
            .iter()
            .any(|variant| variant.choices().is_none() && variant.has_type(JsonType::String))
    }

    /// Whether an `enum` or `const` has this string.
    fn lists(&self, text: &str) -> bool {
        self.variants
            .iter()
            .filter_map(SchemaVariant::choices)
            .flatten()
            .any(|choice| choice == text)
    }

    /// The value that the model meant by an XML argument's `text`, which has no quotes to tell a
    /// string from other values. `None` if the argument is empty and cannot be a string.
    pub(super) fn read(&self, text: &str) -> Option<Literal> {
        let as_text = Literal::Text(text.into());
        if self.lists(text) {
            return Some(as_text);
        }
        if !self.admits_free_text() {
            return match text.trim_matches(is_space) {
                "" => None,
                word if self.lists(word) => Some(Literal::Text(word.into())),
                word => Some(Literal::parse(word).map_or(as_text, |value| self.coerce(value))),
            };
        }
        if self.types().0 == [JsonType::String] {
            return Some(as_text);
        }
        Some(match Literal::parse(text) {
            None | Some(Literal::Text(_)) => as_text,
            // As a number, a version such as 1.10 or an id of 30 digits would lose something.
            Some(Literal::Number(_)) if !survives_as_number(text) && self.fits(&as_text) => as_text,
            Some(value) if self.fits(&value) => self.coerce(value),
            Some(_) => as_text,
        })
    }

    /// Converts a value to a type that is allowed, at any depth: removes quotes that should not be
    /// there, adds those that should, and writes `5.0` as `5` for an integer.
    pub(super) fn coerce(&self, value: Literal) -> Literal {
        match value {
            Literal::Null => value,
            Literal::Text(ref text) if self.admits_free_text() || self.lists(text) => value,
            Literal::Text(ref text) => match Literal::parse(text) {
                None | Some(Literal::Text(_)) => value,
                Some(inner) if self.admits(JsonType::of(&inner)) => self.coerce(inner),
                Some(_) => value,
            },
            _ if !self.admits(JsonType::of(&value)) && self.types().is_only_text() => {
                Literal::Text(value.to_string())
            }
            Literal::Number(number) if self.wants_integers() => {
                Literal::Number(integer_digits(&number).unwrap_or(number))
            }
            Literal::Bool(_) | Literal::Number(_) => value,
            Literal::List(items) => Literal::List(self.coerce_items(items)),
            Literal::Map(members) => {
                let coerce = |(key, value): (String, Literal)| {
                    let value = self.member(&key).coerce(value);
                    (key, value)
                };
                Literal::Map(members.into_iter().map(coerce).collect())
            }
        }
    }

    /// Whether it allows integers, and no other numbers.
    fn wants_integers(&self) -> bool {
        let is_fraction = |choice: &Value| choice.is_f64();
        let takes_fractions = |variant: &SchemaVariant<'_>| {
            variant.has_type(JsonType::Number)
                && variant.choices().is_none_or(|list| list.iter().any(is_fraction))
        };
        self.admits(JsonType::Integer) && !self.variants.iter().any(takes_fractions)
    }

    fn coerce_items(&self, items: Vec<Literal>) -> Vec<Literal> {
        let item = |at| self.inside(JsonType::Array, |variant, _| variant.item(at));
        let prefix = self.variants.iter().map(SchemaVariant::prefix_length).max().unwrap_or(0);
        let rest = item(prefix);
        let coerce =
            |(at, value)| if at < prefix { item(at).coerce(value) } else { rest.coerce(value) };
        items.into_iter().enumerate().map(coerce).collect()
    }
}

/// Whether a client that parses `text` as a number and prints it gets the same text.
fn survives_as_number(text: &str) -> bool {
    let word = text.trim_matches(is_space);
    word.parse::<serde_json::Number>().is_ok_and(|number| number.to_string() == word)
}

impl JsonTypes {
    pub(super) fn has(&self, json_type: JsonType) -> bool {
        self.0.contains(&json_type)
    }

    fn is_only_text(&self) -> bool {
        self.0 == [JsonType::String] || self.0 == [JsonType::Null, JsonType::String]
    }

    pub(super) fn has_containers(&self) -> bool {
        self.has(JsonType::Array) || self.has(JsonType::Object)
    }

    /// Whether text that begins with `start` may yet be [read](AllowedValues::read) as something
    /// other than a string.
    pub(super) fn may_be_literal(&self, start: &str) -> bool {
        let word = start.trim_matches(is_space).to_ascii_lowercase();
        let begins = |words: [&str; 2]| words.iter().any(|known| known.starts_with(&word));
        let in_number = |character: char| character.is_ascii_digit() || "+-._e".contains(character);
        self.0.iter().any(|json_type| match json_type {
            JsonType::String => false,
            JsonType::Null => begins(["null", "none"]),
            JsonType::Boolean => begins(["true", "false"]),
            JsonType::Integer | JsonType::Number => word.chars().all(in_number),
            JsonType::Array => word.is_empty() || word.starts_with(['[', '(']),
            JsonType::Object => word.is_empty() || word.starts_with('{'),
        })
    }
}
