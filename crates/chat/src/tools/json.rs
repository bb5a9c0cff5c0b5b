//! Calls in the JSON style.

use serde_json::{Map, Value};

use super::schema::Argument;
use super::{Parsed, Tool};
use crate::ToolCall;

/// Collects one JSON object.
#[derive(Debug, Default)]
pub(super) struct Object {
    text: String,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Object {
    /// Takes the next character, of which the first must be `{`.
    pub(super) fn push(&mut self, letter: char, tools: &[Tool]) -> Parsed {
        let escaped = std::mem::take(&mut self.escaped);
        match letter {
            // Models often break a line inside a string, which JSON forbids.
            ..' ' if self.in_string && !escaped => {
                self.text += &format!("\\u{:04x}", letter as u32);
                return Parsed::Unfinished;
            }
            '\\' => self.escaped = !escaped,
            '"' if !escaped => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => self.depth -= 1,
            '<' if !self.in_string => return Parsed::Broken,
            _ => {}
        }
        self.text.push(letter);
        match self.depth {
            0 => call(&self.text, tools).map_or(Parsed::Broken, Parsed::Call),
            _ => Parsed::Unfinished,
        }
    }
}

fn call(text: &str, tools: &[Tool]) -> Option<ToolCall> {
    let mut call: Map<String, Value> = serde_json::from_str(text).ok()?;
    let name = call.get("name")?;
    let tool = tools.iter().find(|tool| tool.name == *name)?;
    let arguments = match call.remove("arguments").or_else(|| call.remove("parameters")) {
        None | Some(Value::Null) => Map::new(),
        Some(Value::Object(arguments)) => arguments,
        Some(quoted) => serde_json::from_str(quoted.as_str()?).ok()?,
    };
    let mended = arguments.into_iter().map(|(key, value)| {
        let value = Argument::new(&tool.parameters, &key).mend(value);
        (key, value)
    });
    Some(ToolCall { id: None, name: tool.name.clone(), arguments: mended.collect() })
}
