//! Reads a JSON schema as a list of shapes, of which a value must have one.
//!
//! The parser and the grammar both see schemas in this way, which keeps them in agreement.

use std::collections::HashSet;

use serde_json::Value;

use super::literal::{Literal, whole};
use super::pattern::Pattern;

/// The steps that one question about a schema may take, since unions and references multiply.
pub(crate) const QUESTION_FUEL: usize = 1 << 16;
/// What compiling a short pattern counts as, in steps.
const PATTERN_FUEL: usize = 256;

/// Keywords that rule out values, with the kind to which each applies if it is only one.
#[rustfmt::skip]
pub(crate) const ASSERTIONS: [(&str, Option<Kind>); 35] = {
    const NUMBER: Option<Kind> = Some(Kind::Number);
    const STRING: Option<Kind> = Some(Kind::String);
    const ARRAY: Option<Kind> = Some(Kind::Array);
    const OBJECT: Option<Kind> = Some(Kind::Object);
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
pub(crate) enum Kind {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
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
        Self::NAMED.into_iter().map(|(_, kind)| kind)
    }

    /// The kinds that the value of a `type` keyword names, if it is well formed.
    pub(crate) fn named_by(names: &Value) -> Option<Vec<Self>> {
        let kind = |name: &Value| {
            let name = name.as_str()?;
            Some(Self::NAMED.iter().find(|(own, _)| own.eq_ignore_ascii_case(name))?.1)
        };
        names
            .as_array()
            .map_or(std::slice::from_ref(names), Vec::as_slice)
            .iter()
            .map(kind)
            .collect()
    }

    /// The narrowest kind of a value.
    pub(crate) fn of(value: &Literal) -> Self {
        match value {
            Literal::Null => Self::Null,
            Literal::Bool(_) => Self::Boolean,
            Literal::Number(number) if whole(number).is_some() => Self::Integer,
            Literal::Number(_) => Self::Number,
            Literal::Text(_) => Self::String,
            Literal::List(_) => Self::Array,
            Literal::Map(_) => Self::Object,
        }
    }

    pub(crate) fn includes(self, other: Self) -> bool {
        self == other || (self, other) == (Self::Number, Self::Integer)
    }
}

/// Parts of a schema that all apply to one value. With none, any value will do.
#[derive(Clone)]
pub(crate) struct Schema<'a> {
    /// Where references are looked up.
    root: &'a Value,
    parts: Vec<&'a Value>,
}

/// One way through the unions of a schema: parts whose own keywords all apply to the value.
#[derive(Clone)]
pub(crate) struct Shape<'a> {
    root: &'a Value,
    pub(crate) parts: Vec<&'a Value>,
}

/// Takes `steps` out of `fuel`, if it has as many.
pub(crate) fn spend(fuel: &mut usize, steps: usize) -> Option<()> {
    let left = fuel.checked_sub(steps);
    *fuel = left.unwrap_or(0);
    left.map(drop)
}

/// Whether `text` matches `pattern`. In doubt, it does.
pub(crate) fn matches(pattern: &str, text: &str, fuel: &mut usize) -> bool {
    spend(fuel, PATTERN_FUEL + pattern.len() / 4).is_none()
        || Pattern::new(pattern).is_none_or(|it| it.matches(text))
}

impl<'a> Schema<'a> {
    pub(crate) fn new(root: &'a Value) -> Self {
        Self { root, parts: vec![root] }
    }

    /// Follows `$ref` and `allOf`, and forks at `anyOf` and `oneOf`, unless the fuel runs out.
    pub(crate) fn shapes(&self, fuel: &mut usize) -> Option<Vec<Shape<'a>>> {
        /// A way through the schema that has not ended.
        #[derive(Clone)]
        struct Way<'a> {
            seen: Vec<&'a Value>,
            unseen: Vec<&'a Value>,
            unions: Vec<&'a [Value]>,
        }
        let unseen = self.parts.iter().rev().copied().collect();
        let mut ways = vec![Way { seen: Vec::new(), unseen, unions: Vec::new() }];
        let mut shapes = Vec::new();
        while let Some(mut way) = ways.pop() {
            spend(fuel, 1 + way.seen.len() / 8)?;
            if let Some(part) = way.unseen.pop() {
                if rules_out_everything(part) {
                    continue;
                }
                if !way.seen.iter().any(|seen| std::ptr::eq(*seen, part)) {
                    way.seen.push(part);
                    way.unseen.extend(list(part, "allOf").unwrap_or_default().iter().rev());
                    way.unseen.extend(target(self.root, part));
                    way.unions.extend(["anyOf", "oneOf"].iter().filter_map(|key| list(part, key)));
                }
                ways.push(way);
            } else if let Some(union) = way.unions.pop() {
                spend(fuel, union.len() * (1 + way.seen.len() / 8))?;
                ways.extend(union.iter().rev().map(|it| Way { unseen: vec![it], ..way.clone() }));
            } else {
                way.seen.retain(|part| has_assertions(part) || is_dangling(self.root, part));
                shapes.push(Shape { root: self.root, parts: way.seen });
            }
        }
        Some(shapes)
    }
}

impl<'a> Shape<'a> {
    /// The shape that every value has.
    pub(crate) fn any() -> Self {
        Self { root: &Value::Null, parts: Vec::new() }
    }

    /// Equal for shapes that are made of the same parts.
    pub(crate) fn identity(&self) -> Vec<*const Value> {
        self.parts.iter().map(|&part| std::ptr::from_ref(part)).collect()
    }

    /// The values that its parts give to a keyword.
    pub(crate) fn keyword(&self, name: &str) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(move |part| part.get(name))
    }

    /// The tightest bounds that a pair of keywords, such as `minItems` and `maxItems`, set.
    pub(crate) fn counts(&self, least: &str, most: &str) -> (usize, usize) {
        let count = |value: &Value| Some(value.as_f64()? as usize);
        let least = self.keyword(least).filter_map(count).max();
        let most = self.keyword(most).filter_map(count).min();
        (least.unwrap_or(0), most.unwrap_or(usize::MAX))
    }

    /// The values that it lists with `const` or `enum`, if it does. Its other keywords apply too.
    pub(crate) fn choices(&self) -> Option<&'a [Value]> {
        self.lists().min_by_key(|list| list.len())
    }

    pub(crate) fn lists(&self) -> impl Iterator<Item = &'a [Value]> {
        let constants = self.keyword("const").map(std::slice::from_ref);
        constants.chain(self.keyword("enum").filter_map(|list| Some(&list.as_array()?[..])))
    }

    /// Whether its `type` takes this kind. Without one, `properties` means an object, and so on.
    pub(crate) fn has_type(&self, kind: Kind) -> bool {
        let mut named = false;
        for part in &self.parts {
            let Some(kinds) = Kind::named_by(&part["type"]) else { continue };
            let is_null = kind == Kind::Null && part["nullable"] == true;
            if !is_null && !kinds.iter().any(|own| own.includes(kind)) {
                return false;
            }
            named = true;
        }
        if named || self.choices().is_some() {
            return true;
        }
        let used = ASSERTIONS.iter().filter(|(name, _)| self.keyword(name).next().is_some());
        let mut implied = used.filter_map(|(_, kind)| *kind).peekable();
        implied.peek().is_none() || implied.any(|own| own.includes(kind))
    }

    /// Whether some value of this kind may have the shape.
    pub(crate) fn admits(&self, kind: Kind) -> bool {
        let is_of_kind = |choice: &Value| kind.includes(Kind::of(&choice.into()));
        self.has_type(kind) && self.choices().is_none_or(|list| list.iter().any(is_of_kind))
    }

    /// How many of an array's first items have schemas of their own.
    pub(crate) fn prefix_length(&self) -> usize {
        self.parts.iter().map(|part| items(part).0.len()).max().unwrap_or(0)
    }

    pub(crate) fn item(&self, index: usize) -> Schema<'a> {
        let parts = self.parts.iter().filter_map(|part| {
            let (prefix, rest) = items(part);
            prefix.get(index).or(rest)
        });
        Schema { root: self.root, parts: parts.collect() }
    }

    pub(crate) fn required(&self) -> impl Iterator<Item = &'a str> {
        self.keyword("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str)
    }

    /// The keys that it names, each once, in the order of the schema.
    pub(crate) fn keys(&self) -> Vec<&'a str> {
        let properties = self.keyword("properties").filter_map(Value::as_object);
        let keys = properties.flat_map(|it| it.keys().map(String::as_str)).chain(self.required());
        let mut seen = HashSet::new();
        keys.filter(|key| seen.insert(*key)).collect()
    }

    /// Whether a tool of this shape takes arguments that it does not name. Unlike other objects,
    /// one with `properties` has to say so: left open, it lets a model invent them without end.
    pub(crate) fn takes_other_arguments(&self) -> bool {
        let uses = |name| self.keyword(name).next().is_some();
        let invites = self.keyword("additionalProperties").any(|schema| *schema != false);
        invites || uses("patternProperties") || !uses("properties") && !uses("additionalProperties")
    }

    /// Whether a tool of this shape leaves all its keys to the model.
    pub(crate) fn is_map(&self) -> bool {
        self.keyword("properties").next().is_none() && self.takes_other_arguments()
    }

    /// Whether a tool of this shape takes this argument.
    pub(crate) fn takes_argument(&self, key: &str) -> bool {
        self.declares(key) || self.takes_other_arguments()
    }

    pub(crate) fn declares(&self, key: &str) -> bool {
        self.keyword("properties").any(|properties| properties.get(key).is_some())
            || self.required().any(|required| required == key)
    }

    pub(crate) fn member(&self, key: &str, fuel: &mut usize) -> Schema<'a> {
        self.member_where(Some(key), |pattern| matches(pattern, key, fuel))
    }

    /// The schema of a member whose key `matches` some of the `patternProperties`.
    pub(crate) fn member_where(
        &self,
        key: Option<&str>,
        mut matches: impl FnMut(&str) -> bool,
    ) -> Schema<'a> {
        let mut parts = Vec::new();
        for &part in &self.parts {
            let before = parts.len();
            parts.extend(key.and_then(|key| part["properties"].get(key)));
            let patterns = part["patternProperties"].as_object().into_iter().flatten();
            parts.extend(patterns.filter(|(pattern, _)| matches(pattern)).map(|(_, it)| it));
            if parts.len() == before {
                parts.extend(part.get("additionalProperties"));
            }
        }
        if parts.is_empty() {
            parts.extend(self.keyword("unevaluatedProperties"));
        }
        Schema { root: self.root, parts }
    }

    /// The schema of an object's keys.
    pub(crate) fn key_schema(&self) -> Schema<'a> {
        Schema { root: self.root, parts: self.keyword("propertyNames").collect() }
    }
}

fn list<'a>(part: &'a Value, keyword: &str) -> Option<&'a [Value]> {
    part[keyword].as_array().map(Vec::as_slice)
}

/// The schemas of an array's first items, and of the rest. Drafts before 2020 spell them otherwise.
fn items(part: &Value) -> (&[Value], Option<&Value>) {
    let (prefix, rest) = match list(part, "items") {
        Some(prefix) => (prefix, "additionalItems"),
        None => (list(part, "prefixItems").unwrap_or_default(), "items"),
    };
    (prefix, part.get(rest).or(part.get("unevaluatedItems")))
}

fn has_assertions(part: &Value) -> bool {
    let mut keys = part.as_object().into_iter().flat_map(|members| members.keys());
    keys.any(|key| ASSERTIONS.iter().any(|(name, _)| name == key))
}

/// `false`, or zod's `{"not": {}}`.
fn rules_out_everything(part: &Value) -> bool {
    *part == false || part["not"] == true || part["not"].as_object().is_some_and(|it| it.is_empty())
}

/// Whether `part` has a reference that leads nowhere in `root`.
pub(crate) fn is_dangling(root: &Value, part: &Value) -> bool {
    part.get("$ref").is_some() && target(root, part).is_none()
}

/// What `part` refers to. Some generators percent-encode the pointer, as a URI's fragment should be.
pub(crate) fn target<'a>(root: &'a Value, part: &Value) -> Option<&'a Value> {
    let pointer = part["$ref"].as_str()?.strip_prefix('#')?;
    let found = root.pointer(pointer).or((pointer == "/").then_some(root));
    found.or_else(|| root.pointer(&percent_decoded(pointer)?))
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
