//! Tells whether a value has a shape, to choose among the members of a union or check a strict call.
//!
//! Keywords that no grammar enforces are passed over, and once the fuel is spent everything fits.

use std::collections::HashSet;

use serde_json::Value;

use super::formats;
use super::literal::Literal;
use super::schema::{Kind, Schema, Shape, matches, spend};

pub(crate) fn follows(value: &Literal, schema: &Schema<'_>, fuel: &mut usize) -> bool {
    schema.shapes(fuel).is_none_or(|shapes| shapes.iter().any(|shape| fits(value, shape, fuel)))
}

pub(crate) fn fits(value: &Literal, shape: &Shape<'_>, fuel: &mut usize) -> bool {
    shape.lists().all(|list| list.iter().any(|choice| value.equals(choice)))
        && fits_unlisted(value, shape, fuel)
}

/// The same, but for `enum` and `const`.
pub(crate) fn fits_unlisted(value: &Literal, shape: &Shape<'_>, fuel: &mut usize) -> bool {
    if !shape.has_type(Kind::of(value)) {
        return false;
    }
    if spend(fuel, 1).is_none() {
        return true;
    }
    let counts = |count, least, most| {
        let (least, most) = shape.counts(least, most);
        (least..=most).contains(&count)
    };
    match value {
        Literal::Null | Literal::Bool(_) => true,
        Literal::Number(number) => number.parse().is_ok_and(|number| is_in_range(number, shape)),
        Literal::Text(text) => {
            let format = |name: &Value| formats::pattern(name.as_str()?, false);
            let mut patterns = shape.keyword("pattern").filter_map(Value::as_str);
            counts(text.chars().count(), "minLength", "maxLength")
                && patterns.all(|pattern| matches(pattern, text, fuel))
                && shape.keyword("format").filter_map(format).all(|it| matches(&it, text, fuel))
        }
        Literal::List(items) => {
            counts(items.len(), "minItems", "maxItems")
                && items.iter().enumerate().all(|(at, item)| follows(item, &shape.item(at), fuel))
        }
        Literal::Map(members) => {
            let is_allowed = |(key, value): &(String, Literal)| {
                follows(&Literal::Text(key.clone()), &shape.key_schema(), fuel)
                    && follows(value, &shape.member(key, fuel), fuel)
            };
            let keys: HashSet<_> = members.iter().map(|(key, _)| key.as_str()).collect();
            counts(keys.len(), "minProperties", "maxProperties")
                && shape.required().all(|key| keys.contains(key))
                && members.iter().all(is_allowed)
        }
    }
}

fn is_in_range(number: f64, shape: &Shape<'_>) -> bool {
    let bounds = |name| shape.keyword(name).filter_map(Value::as_f64);
    // Decimal steps are not exact in binary.
    let is_whole = |steps: f64| (steps - steps.round()).abs() < 1e-6 + steps.abs() * 1e-15;
    let divides = |step: f64| is_whole(number / step);
    bounds("minimum").all(|bound| number >= bound)
        && bounds("maximum").all(|bound| number <= bound)
        && bounds("exclusiveMinimum").all(|bound| number > bound)
        && bounds("exclusiveMaximum").all(|bound| number < bound)
        && bounds("multipleOf").all(divides)
}
