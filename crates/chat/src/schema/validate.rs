//! Tells whether a value fits a schema, to choose among the members of a union or check a strict
//! call.
//!
//! Keywords that no grammar enforces are ignored, and once the fuel is spent everything fits.

use std::collections::HashSet;

use serde_json::Value;

use super::formats;
use super::fuel::spend;
use super::literal::Literal;
use super::pattern::matches;
use super::types::JsonType;
use super::variant::{Schema, SchemaVariant};

/// Whether `value` fits any variant of `schema`.
pub(crate) fn follows(value: &Literal, schema: &Schema<'_>, fuel: &mut usize) -> bool {
    schema
        .variants(fuel)
        .is_none_or(|variants| variants.iter().any(|variant| fits(value, variant, fuel)))
}

pub(crate) fn fits(value: &Literal, variant: &SchemaVariant<'_>, fuel: &mut usize) -> bool {
    variant.lists().all(|list| list.iter().any(|choice| value.equals(choice)))
        && fits_unlisted(value, variant, fuel)
}

/// Like [`fits`], but ignores `enum` and `const`.
pub(crate) fn fits_unlisted(
    value: &Literal,
    variant: &SchemaVariant<'_>,
    fuel: &mut usize,
) -> bool {
    if !variant.has_type(JsonType::of(value)) {
        return false;
    }
    if spend(fuel, 1).is_none() {
        return true;
    }
    match value {
        Literal::Null | Literal::Bool(_) => true,
        Literal::Number(number) => number.parse().is_ok_and(|number| is_in_range(number, variant)),
        Literal::Text(text) => {
            let format = |name: &Value| formats::pattern(name.as_str()?, false);
            let mut patterns = variant.keyword("pattern").filter_map(Value::as_str);
            variant.counts("minLength", "maxLength").contains(text.chars().count())
                && patterns.all(|pattern| matches(pattern, text, fuel))
                && variant
                    .keyword("format")
                    .filter_map(format)
                    .all(|pattern| matches(&pattern, text, fuel))
        }
        Literal::List(items) => {
            variant.counts("minItems", "maxItems").contains(items.len())
                && items.iter().enumerate().all(|(at, item)| follows(item, &variant.item(at), fuel))
        }
        Literal::Map(members) => {
            let is_allowed = |(key, value): &(String, Literal)| {
                follows(&Literal::Text(key.clone()), &variant.key_schema(), fuel)
                    && follows(value, &variant.member(key, fuel), fuel)
            };
            let keys: HashSet<_> = members.iter().map(|(key, _)| key.as_str()).collect();
            variant.counts("minProperties", "maxProperties").contains(keys.len())
                && variant.required().all(|key| keys.contains(key))
                && members.iter().all(is_allowed)
        }
    }
}

fn is_in_range(number: f64, variant: &SchemaVariant<'_>) -> bool {
    let bounds = |name| variant.keyword(name).filter_map(Value::as_f64);
    // Decimal steps are not exact in binary.
    let is_whole = |steps: f64| (steps - steps.round()).abs() < 1e-6 + steps.abs() * 1e-15;
    let divides = |step: f64| is_whole(number / step);
    bounds("minimum").all(|bound| number >= bound)
        && bounds("maximum").all(|bound| number <= bound)
        && bounds("exclusiveMinimum").all(|bound| number > bound)
        && bounds("exclusiveMaximum").all(|bound| number < bound)
        && bounds("multipleOf").all(divides)
}
