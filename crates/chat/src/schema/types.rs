//! JSON Schema's types, and the keywords that constrain each.

use serde_json::Value;

use super::literal::{Literal, integer_digits};

/// The keywords that rule out values, which JSON Schema calls assertions. Each comes with the type
/// that it applies to, or `None` if it applies to any.
#[rustfmt::skip]
pub(crate) const ASSERTIONS: [(&str, Option<JsonType>); 35] = {
    const NUMBER: Option<JsonType> = Some(JsonType::Number);
    const STRING: Option<JsonType> = Some(JsonType::String);
    const ARRAY: Option<JsonType> = Some(JsonType::Array);
    const OBJECT: Option<JsonType> = Some(JsonType::Object);
    [
        ("type", None), ("enum", None), ("const", None), ("not", None), ("if", None),
        ("format", None), ("$dynamicRef", None), ("$recursiveRef", None),
        ("minimum", NUMBER), ("maximum", NUMBER), ("exclusiveMinimum", NUMBER),
        ("exclusiveMaximum", NUMBER), ("multipleOf", NUMBER),
        ("minLength", STRING), ("maxLength", STRING), ("pattern", STRING),
        ("items", ARRAY), ("prefixItems", ARRAY), ("minItems", ARRAY), ("maxItems", ARRAY),
        ("uniqueItems", ARRAY), ("contains", ARRAY), ("unevaluatedItems", ARRAY),
        ("properties", OBJECT), ("required", OBJECT), ("additionalProperties", OBJECT),
        ("patternProperties", OBJECT), ("propertyNames", OBJECT), ("minProperties", OBJECT),
        ("maxProperties", OBJECT), ("unevaluatedProperties", OBJECT), ("dependencies", OBJECT),
        ("dependentRequired", OBJECT), ("dependentSchemas", OBJECT), ("nullable", None),
    ]
};

/// JSON Schema's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum JsonType {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}

impl JsonType {
    const NAMED: [(&str, Self); 7] = [
        ("null", Self::Null),
        ("boolean", Self::Boolean),
        ("integer", Self::Integer),
        ("number", Self::Number),
        ("string", Self::String),
        ("array", Self::Array),
        ("object", Self::Object),
    ];

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::NAMED.into_iter().map(|(_, json_type)| json_type)
    }

    /// The types that the value of a `type` keyword names, if it is well formed.
    pub(crate) fn named_by(names: &Value) -> Option<Vec<Self>> {
        let json_type = |name: &Value| {
            let name = name.as_str()?;
            Some(Self::NAMED.iter().find(|(own, _)| own.eq_ignore_ascii_case(name))?.1)
        };
        names
            .as_array()
            .map_or(std::slice::from_ref(names), Vec::as_slice)
            .iter()
            .map(json_type)
            .collect()
    }

    /// The narrowest type of a value.
    pub(crate) fn of(value: &Literal) -> Self {
        match value {
            Literal::Null => Self::Null,
            Literal::Bool(_) => Self::Boolean,
            Literal::Number(number) if integer_digits(number).is_some() => Self::Integer,
            Literal::Number(_) => Self::Number,
            Literal::Text(_) => Self::String,
            Literal::List(_) => Self::Array,
            Literal::Map(_) => Self::Object,
        }
    }

    /// Whether every value of type `other` has this type too.
    pub(crate) fn includes(self, other: Self) -> bool {
        self == other || (self, other) == (Self::Number, Self::Integer)
    }
}
