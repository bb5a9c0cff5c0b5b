//! Where Jinja in Python behaves differently from MiniJinja, and templates can tell.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use crate::tokenizer::shield::MARK;

/// Deeper than any JSON that can be parsed. A namespace that holds itself stops here.
pub(super) const MAX_DEPTH: usize = 160;

/// Replaces MiniJinja's filters, tests and methods where Python's differ.
pub(super) fn install(environment: &mut Environment) {
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python_str(value)?)?));
    environment.set_unknown_method_callback(method);
    environment.add_filter("string", python_str);
    environment.add_filter("safe", python_str);
    environment.add_filter("trim", trim);
    environment.add_filter("join", join);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_filter("items", |map: &Value| match map.kind() {
        ValueKind::Undefined => Ok(Value::from(Vec::<Value>::new())),
        _ => minijinja::filters::items(map),
    });
    environment.add_test("iterable", has_items);
    environment.add_test("sequence", has_items);
    environment
        .add_test("number", |v: &Value| matches!(v.kind(), ValueKind::Number | ValueKind::Bool));
}

/// JSON as a template's value.
pub(super) fn value(json: &serde_json::Value) -> Value {
    let container: Value = match json {
        serde_json::Value::Array(items) => items.iter().map(value).collect(),
        serde_json::Value::Object(members) => {
            members.iter().map(|(key, member)| (key.as_str(), value(member))).collect()
        }
        scalar => return Value::from_serialize(scalar),
    };
    container
        .as_object()
        .map_or(Value::UNDEFINED, |inner| Value::from_object(PythonContainer(inner.clone())))
}

/// A list or dictionary that prints as it would in Python, even where `~` or a filter turns it into
/// text.
#[derive(Debug)]
struct PythonContainer(DynObject);

impl Object for PythonContainer {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.0.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.enumerate()
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&python_str(&Value::from_dyn_object(self.0.clone())).map_err(|_| fmt::Error)?)
    }
}

pub(super) fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

fn has_items(value: &Value) -> bool {
    !matches!(value.kind(), ValueKind::None | ValueKind::Bool | ValueKind::Number)
}

fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}

fn join(items: &Value, separator: Option<&str>) -> Result<String, Error> {
    let items: Result<Vec<_>, _> = items.try_iter()?.map(|item| python_str(&item)).collect();
    Ok(items?.join(separator.unwrap_or_default()))
}

/// Python's `str.isspace`, which also takes the four ASCII separators.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn trim(value: &Value, characters: Option<&str>) -> Result<String, Error> {
    let is_trimmed = |character| {
        characters.map_or(is_space(character), |characters| characters.contains(character))
    };
    Ok(python_str(value)?.trim_matches(is_trimmed).into())
}

/// Python's methods on values, where `minijinja_contrib` lacks them or differs.
fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name, arguments) {
        (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
        (Some(text), "removeprefix", [part]) => {
            Ok(text.strip_prefix(&part.to_string()).unwrap_or(text).into())
        }
        (Some(text), "removesuffix", [part]) => {
            Ok(text.strip_suffix(&part.to_string()).unwrap_or(text).into())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    }
}

/// Python's `str`.
pub(super) fn python_str(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => repr(value, 0),
    }
}

/// Python's `repr`.
fn repr(value: &Value, depth: usize) -> Result<String, Error> {
    let inner = |item: &Value| repr(item, depth + 1);
    Ok(match value.kind() {
        _ if depth > MAX_DEPTH => return Err(invalid("the value is nested too deeply")),
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
        ValueKind::Seq | ValueKind::Iterable => {
            let items: Result<Vec<_>, _> = value.try_iter()?.map(|item| inner(&item)).collect();
            format!("[{}]", items?.join(", "))
        }
        ValueKind::Map => {
            let member = |key| Ok(format!("{}: {}", inner(&key)?, inner(&value.get_item(&key)?)?));
            let members: Result<Vec<_>, Error> = value.try_iter()?.map(member).collect();
            format!("{{{}}}", members?.join(", "))
        }
        _ => value.to_string(),
    })
}

/// Rust switches to an exponent at the same sizes as Python, but writes it without sign or padding.
fn float(number: f64) -> String {
    let shortest = format!("{number:?}");
    match shortest.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => shortest,
    }
}

/// Python's `repr` of a string.
fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut literal = String::from(quote);
    for character in text.chars() {
        match u32::from(character) {
            _ if character == quote || character == '\\' => literal.extend(['\\', character]),
            0x9 | 0xa | 0xd => literal.extend(character.escape_default()),
            _ if character == MARK || is_printable(character) => literal.push(character),
            code @ ..=0xff => literal += &format!("\\x{code:02x}"),
            code @ ..=0xffff => literal += &format!("\\u{code:04x}"),
            code => literal += &format!("\\U{code:08x}"),
        }
    }
    literal.push(quote);
    literal
}

/// Python's `str.isprintable`. Rust has the same rule, but shows it only by what `escape_debug`
/// leaves alone. That escapes a combining accent at the start of a string, hence the space.
fn is_printable(character: char) -> bool {
    matches!(character, ' '..='~') || format!(" {character}").escape_debug().count() == 2
}
