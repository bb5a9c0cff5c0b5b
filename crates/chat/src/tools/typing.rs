//! Gives a value the type that its schema allows.

use std::collections::HashSet;

use serde_json::Value;

use super::is_space;
use super::literal::{Literal, whole};
use super::schema::{Kind, QUESTION_FUEL, Schema, Shape};
use super::validate::fits;

/// The shapes of which a value should have one.
pub(super) struct Expected<'a>(pub(super) Vec<Shape<'a>>);

/// The kinds of value that a schema admits.
#[derive(Clone, Debug)]
pub(super) struct Kinds(Vec<Kind>);

impl<'a> Expected<'a> {
    /// The shapes that a tool's arguments may have together.
    pub(super) fn arguments(parameters: &'a Value) -> Self {
        let shapes = Schema::new(parameters).shapes(&mut { QUESTION_FUEL }).unwrap_or_default();
        Self::or_any(shapes.into_iter().filter(|shape| shape.has_type(Kind::Object)).collect())
    }

    fn or_any(shapes: Vec<Shape<'a>>) -> Self {
        Self(if shapes.is_empty() { vec![Shape::any()] } else { shapes })
    }

    pub(super) fn member(&self, key: &str) -> Self {
        self.inside(Kind::Object, |shape, fuel| shape.member(key, fuel))
    }

    fn inside(&self, kind: Kind, schema: impl Fn(&Shape<'a>, &mut usize) -> Schema<'a>) -> Self {
        let mut fuel = QUESTION_FUEL;
        let mut shapes = Vec::new();
        for outer in self.0.iter().filter(|shape| shape.has_type(kind)) {
            let inner = schema(outer, &mut fuel).shapes(&mut fuel);
            shapes.extend(inner.unwrap_or_else(|| vec![Shape::any()]));
        }
        let mut seen = HashSet::new();
        shapes.retain(|shape| seen.insert(shape.identity()));
        Self::or_any(shapes)
    }

    pub(super) fn kinds(&self) -> Kinds {
        Kinds(Kind::all().filter(|&kind| self.admits(kind)).collect())
    }

    fn admits(&self, kind: Kind) -> bool {
        self.0.iter().any(|shape| shape.admits(kind))
    }

    pub(super) fn fits(&self, value: &Literal) -> bool {
        let mut fuel = QUESTION_FUEL;
        self.0.iter().any(|shape| fits(value, shape, &mut fuel))
    }

    /// Whether it admits strings that it does not list.
    pub(super) fn admits_free_text(&self) -> bool {
        self.0.iter().any(|shape| shape.choices().is_none() && shape.has_type(Kind::String))
    }

    fn lists(&self, text: &str) -> bool {
        self.0.iter().filter_map(Shape::choices).flatten().any(|choice| choice == text)
    }

    /// The value that the model meant by `text`, which has no quotes to tell a string from the
    /// rest. `None` if it left the argument empty.
    pub(super) fn read(&self, text: &str) -> Option<Literal> {
        let as_text = Literal::Text(text.into());
        if self.lists(text) {
            return Some(as_text);
        }
        if !self.admits_free_text() {
            return match text.trim_matches(is_space) {
                "" => None,
                word if self.lists(word) => Some(Literal::Text(word.into())),
                word => Some(Literal::parse(word).map_or(as_text, |it| self.mend(it))),
            };
        }
        if self.kinds().0 == [Kind::String] {
            return Some(as_text);
        }
        Some(match Literal::parse(text) {
            None | Some(Literal::Text(_)) => as_text,
            // As a number, a version such as 1.10 or an id of 30 digits would lose something.
            Some(Literal::Number(_)) if !survives_as_number(text) && self.fits(&as_text) => as_text,
            Some(value) if self.fits(&value) => self.mend(value),
            Some(_) => as_text,
        })
    }

    /// Mends what is quoted and should not be, the reverse, and `5.0` for an integer, at any depth.
    pub(super) fn mend(&self, value: Literal) -> Literal {
        match value {
            Literal::Null => value,
            Literal::Text(ref text) if self.admits_free_text() || self.lists(text) => value,
            Literal::Text(ref text) => match Literal::parse(text) {
                None | Some(Literal::Text(_)) => value,
                Some(inner) if self.admits(Kind::of(&inner)) => self.mend(inner),
                Some(_) => value,
            },
            _ if !self.admits(Kind::of(&value)) && self.kinds().is_only_text() => {
                Literal::Text(value.to_string())
            }
            Literal::Number(number) if self.wants_integers() => {
                Literal::Number(whole(&number).unwrap_or(number))
            }
            Literal::Bool(_) | Literal::Number(_) => value,
            Literal::List(items) => Literal::List(self.mend_items(items)),
            Literal::Map(members) => {
                let mend = |(key, value): (String, Literal)| {
                    let value = self.member(&key).mend(value);
                    (key, value)
                };
                Literal::Map(members.into_iter().map(mend).collect())
            }
        }
    }

    fn wants_integers(&self) -> bool {
        let is_fraction = |choice: &Value| choice.is_f64();
        let takes_fractions = |shape: &Shape<'_>| {
            shape.has_type(Kind::Number)
                && shape.choices().is_none_or(|it| it.iter().any(is_fraction))
        };
        self.admits(Kind::Integer) && !self.0.iter().any(takes_fractions)
    }

    fn mend_items(&self, items: Vec<Literal>) -> Vec<Literal> {
        let item = |at| self.inside(Kind::Array, |shape, _| shape.item(at));
        let prefix = self.0.iter().map(Shape::prefix_length).max().unwrap_or(0);
        let rest = item(prefix);
        let mend = |(at, value)| if at < prefix { item(at).mend(value) } else { rest.mend(value) };
        items.into_iter().enumerate().map(mend).collect()
    }
}

fn survives_as_number(text: &str) -> bool {
    let word = text.trim_matches(is_space);
    word.parse::<serde_json::Number>().is_ok_and(|number| number.to_string() == word)
}

impl Kinds {
    pub(super) fn has(&self, kind: Kind) -> bool {
        self.0.contains(&kind)
    }

    fn is_only_text(&self) -> bool {
        self.0 == [Kind::String] || self.0 == [Kind::Null, Kind::String]
    }

    pub(super) fn has_containers(&self) -> bool {
        self.has(Kind::Array) || self.has(Kind::Object)
    }

    /// Whether text that begins with `start` may yet be [read](Expected::read) as no string.
    pub(super) fn may_be_literal(&self, start: &str) -> bool {
        let word = start.trim_matches(is_space).to_ascii_lowercase();
        let begins = |words: [&str; 2]| words.iter().any(|it| it.starts_with(&word));
        let in_number = |letter: char| letter.is_ascii_digit() || "+-._e".contains(letter);
        self.0.iter().any(|kind| match kind {
            Kind::String => false,
            Kind::Null => begins(["null", "none"]),
            Kind::Boolean => begins(["true", "false"]),
            Kind::Integer | Kind::Number => word.chars().all(in_number),
            Kind::Array => word.is_empty() || word.starts_with(['[', '(']),
            Kind::Object => word.is_empty() || word.starts_with('{'),
        })
    }
}
