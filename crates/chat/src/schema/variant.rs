//! Reads a JSON schema as a list of variants, of which a value must fit one.
//!
//! A *part* is one schema object, such as `{"type": "string"}`. `$ref` and `allOf` make several
//! parts apply to one value, and `anyOf` and `oneOf` offer a choice. A *variant* is what is left
//! once every choice has been made: a flat list of parts that all apply.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::fuel::spend;
use super::pattern::matches;
use super::types::{ASSERTIONS, JsonType};

/// Parts that all apply to one value, with their references and unions not yet followed. With no
/// parts, any value will do.
#[derive(Clone)]
pub(crate) struct Schema<'a> {
    /// Where references are looked up.
    root: &'a Value,
    parts: Vec<&'a Value>,
}

/// One way through the unions of a schema. Only the parts' own keywords are left to check.
#[derive(Clone)]
pub(crate) struct SchemaVariant<'a> {
    root: &'a Value,
    pub(crate) parts: Vec<&'a Value>,
}

/// Inclusive bounds on a length, or on a number of items or members.
#[derive(Clone, Copy)]
pub(crate) struct CountBounds {
    pub(crate) min: usize,
    pub(crate) max: usize,
}

impl CountBounds {
    pub(crate) fn contains(self, count: usize) -> bool {
        (self.min..=self.max).contains(&count)
    }
}

/// A way through a schema that has not reached its end.
#[derive(Clone)]
struct PartialVariant<'a> {
    /// The parts whose `$ref`, `allOf` and unions have been queued.
    seen: Vec<&'a Value>,
    /// The parts that wait for that.
    unseen: Vec<&'a Value>,
    /// The unions in which no choice has been made yet.
    unions: Vec<&'a [Value]>,
}

impl<'a> Schema<'a> {
    pub(crate) fn new(root: &'a Value) -> Self {
        Self { root, parts: vec![root] }
    }

    /// Follows `$ref` and `allOf`, and forks at `anyOf` and `oneOf`. `None` if the fuel runs out.
    pub(crate) fn variants(&self, fuel: &mut usize) -> Option<Vec<SchemaVariant<'a>>> {
        let unseen = self.parts.iter().rev().copied().collect();
        let mut ways = vec![PartialVariant { seen: Vec::new(), unseen, unions: Vec::new() }];
        let mut variants = Vec::new();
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
                for choice in union.iter().rev() {
                    ways.push(PartialVariant { unseen: vec![choice], ..way.clone() });
                }
            } else {
                way.seen.retain(|part| has_assertions(part) || is_dangling(self.root, part));
                variants.push(SchemaVariant { root: self.root, parts: way.seen });
            }
        }
        Some(variants)
    }
}

impl<'a> SchemaVariant<'a> {
    /// The variant that every value fits.
    pub(crate) fn any() -> Self {
        Self { root: &Value::Null, parts: Vec::new() }
    }

    /// Equal for variants that are made of the same parts.
    pub(crate) fn identity(&self) -> Vec<*const Value> {
        self.parts.iter().map(|&part| std::ptr::from_ref(part)).collect()
    }

    /// The values that its parts give to a keyword.
    pub(crate) fn keyword(&self, name: &str) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(move |part| part.get(name))
    }

    /// The tightest bounds that a pair of keywords, such as `minItems` and `maxItems`, set.
    pub(crate) fn counts(&self, min_keyword: &str, max_keyword: &str) -> CountBounds {
        let count = |value: &Value| Some(value.as_f64()? as usize);
        CountBounds {
            min: self.keyword(min_keyword).filter_map(count).max().unwrap_or(0),
            max: self.keyword(max_keyword).filter_map(count).min().unwrap_or(usize::MAX),
        }
    }

    /// The shortest of its [`lists`](Self::lists), if it has any. Its other keywords apply to those
    /// values too.
    pub(crate) fn choices(&self) -> Option<&'a [Value]> {
        self.lists().min_by_key(|list| list.len())
    }

    /// The values of each `enum` and `const`. A value must be in all of these lists.
    pub(crate) fn lists(&self) -> impl Iterator<Item = &'a [Value]> {
        let constants = self.keyword("const").map(std::slice::from_ref);
        constants.chain(self.keyword("enum").filter_map(|list| Some(&list.as_array()?[..])))
    }

    /// Whether its `type` allows this type. Without that keyword, the other keywords imply one:
    /// `properties` means an object, and so on.
    pub(crate) fn has_type(&self, json_type: JsonType) -> bool {
        let mut named = false;
        for part in &self.parts {
            let Some(types) = JsonType::named_by(&part["type"]) else { continue };
            let is_null = json_type == JsonType::Null && part["nullable"] == true;
            if !is_null && !types.iter().any(|own| own.includes(json_type)) {
                return false;
            }
            named = true;
        }
        if named || self.choices().is_some() {
            return true;
        }
        let used = ASSERTIONS.iter().filter(|(name, _)| self.keyword(name).next().is_some());
        let mut implied = used.filter_map(|(_, json_type)| *json_type).peekable();
        implied.peek().is_none() || implied.any(|own| own.includes(json_type))
    }

    /// Like [`has_type`](Self::has_type), but a list of choices must also have a value of this
    /// type.
    pub(crate) fn admits(&self, json_type: JsonType) -> bool {
        let has_that_type = |choice: &Value| json_type.includes(JsonType::of(&choice.into()));
        self.has_type(json_type) && self.choices().is_none_or(|list| list.iter().any(has_that_type))
    }

    /// How many of an array's first items have schemas of their own.
    pub(crate) fn prefix_length(&self) -> usize {
        self.parts.iter().map(|part| items(part).0.len()).max().unwrap_or(0)
    }

    /// The schema of an array's item.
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
        let keys = properties.flat_map(|map| map.keys().map(String::as_str)).chain(self.required());
        let mut seen = HashSet::new();
        keys.filter(|key| seen.insert(*key)).collect()
    }

    /// As a tool's parameters: whether it takes arguments that it does not name. Unlike other
    /// objects, one with `properties` has to say so, or a model could invent arguments without end.
    pub(crate) fn takes_other_arguments(&self) -> bool {
        let uses = |name| self.keyword(name).next().is_some();
        let allows_more = self.keyword("additionalProperties").any(|schema| *schema != false);
        allows_more
            || uses("patternProperties")
            || !uses("properties") && !uses("additionalProperties")
    }

    /// As a tool's parameters: whether it leaves all its keys to the model.
    pub(crate) fn is_map(&self) -> bool {
        self.keyword("properties").next().is_none() && self.takes_other_arguments()
    }

    /// As a tool's parameters: whether it takes this argument.
    pub(crate) fn takes_argument(&self, key: &str) -> bool {
        self.declares(key) || self.takes_other_arguments()
    }

    /// Whether `properties` or `required` names this key.
    pub(crate) fn declares(&self, key: &str) -> bool {
        self.keyword("properties").any(|properties| properties.get(key).is_some())
            || self.required().any(|required| required == key)
    }

    /// The schema of an object's member.
    pub(crate) fn member(&self, key: &str, fuel: &mut usize) -> Schema<'a> {
        self.member_where(Some(key), |pattern| matches(pattern, key, fuel))
    }

    /// The schema of a member. `key` is `None` for one that is not declared, and `matches` says
    /// which of the `patternProperties` apply to it.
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
            parts
                .extend(patterns.filter(|(pattern, _)| matches(pattern)).map(|(_, schema)| schema));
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

/// The schemas of an array's first items, and the schema of the rest. Before JSON Schema 2020 they
/// were called `items` and `additionalItems`.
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
    *part == false || part["not"] == true || part["not"].as_object().is_some_and(Map::is_empty)
}

/// Whether `part` has a reference that leads nowhere in `root`.
pub(crate) fn is_dangling(root: &Value, part: &Value) -> bool {
    part.get("$ref").is_some() && target(root, part).is_none()
}

/// What `part` refers to. Some generators percent-encode the pointer, as a URI's fragment should
/// be.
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
