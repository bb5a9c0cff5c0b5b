//! Calls in the JSON style.

use serde_json::{Map, Value};

use super::preview::Preview;
use super::schema::Argument;
use super::{Parsed, Tool};
use crate::ToolCall;

/// The depth inside the object of arguments.
const ARGUMENTS: usize = 2;
/// The longest spelling of one character: a pair of surrogates.
const LONGEST_ESCAPE: usize = 12;

/// Collects one JSON object.
#[derive(Debug, Default)]
pub(super) struct Object {
    text: String,
    depth: usize,
    in_string: bool,
    escaped: bool,
    place: Place,
}

/// How far the arguments have been previewed.
#[derive(Debug, Default)]
enum Place {
    #[default]
    Before,
    /// An argument starts at this offset.
    Member(usize),
    /// Its value is a string, which is in the preview up to `shown`.
    Text { member: usize, key: String, shown: usize },
    /// The rest comes when the call is whole.
    After,
}

impl Object {
    /// Takes the next character, of which the first must be `{`.
    pub(super) fn push(&mut self, letter: char, tools: &[Tool], preview: &mut Preview) -> Parsed {
        let escaped = std::mem::take(&mut self.escaped);
        match letter {
            // Models often break a line inside a string, which JSON forbids.
            ..' ' if self.in_string && !escaped => {
                self.text += &format!("\\u{:04x}", letter as u32);
                self.preview(letter, tools, preview);
                return Parsed::Unfinished;
            }
            '\\' => self.escaped = !escaped,
            '"' if !escaped => self.in_string = !self.in_string,
            '{' | '[' if !self.in_string => self.depth += 1,
            '}' | ']' if !self.in_string => self.depth -= 1,
            '<' if !self.in_string => return Parsed::Broken,
            _ => {}
        }
        self.text.push(letter);
        self.preview(letter, tools, preview);
        match self.depth {
            0 => call(&self.text, tools).map_or(Parsed::Broken, Parsed::Call),
            _ => Parsed::Unfinished,
        }
    }

    fn preview(&mut self, letter: char, tools: &[Tool], preview: &mut Preview) {
        if self.depth == ARGUMENTS {
            self.place = self.next_place(letter, tools, preview).unwrap_or(Place::After);
        } else if self.depth < ARGUMENTS && !matches!(self.place, Place::Before) {
            self.place = Place::After;
        }
    }

    fn next_place(&mut self, letter: char, tools: &[Tool], preview: &mut Preview) -> Option<Place> {
        let (text, end) = (&self.text, self.text.len());
        let members = |json: String| serde_json::from_str::<Map<String, Value>>(&json).ok();
        let last = |json| members(json)?.into_iter().next_back();
        let schema = preview.tool.map(|tool| &tools[tool].parameters);
        Some(match std::mem::take(&mut self.place) {
            Place::Before => {
                let call = members(format!("{text}}}}}"))?;
                let (name, key) = (call.get("name")?, call.keys().next_back()?);
                ["arguments", "parameters"].contains(&key.as_str()).then_some(())?;
                preview.tool = Some(tools.iter().position(|tool| tool.name == *name)?);
                Place::Member(end)
            }
            Place::Member(start) if letter == ',' && !self.in_string => {
                let (key, value) = last(format!("{{{}}}", &text[start..end - 1]))?;
                preview.end(&key, &Argument::new(schema?, &key).mend(value));
                Place::Member(end)
            }
            Place::Member(member) if self.in_string && opens_value(text) => {
                match last(format!("{{{}\"}}", &text[member..])) {
                    Some((key, _)) if Argument::new(schema?, &key).admits_strings() => {
                        Place::Text { member, key, shown: end }
                    }
                    _ => Place::Member(member),
                }
            }
            Place::Text { member, shown, .. } if !self.in_string => {
                (shown + 1 == end).then_some(Place::Member(member))?
            }
            Place::Text { member, key, mut shown } => {
                (end - shown <= LONGEST_ESCAPE).then_some(())?;
                if let Ok(more) = serde_json::from_str::<String>(&format!("\"{}\"", &text[shown..]))
                {
                    preview.extend(&key, &more);
                    shown = end;
                }
                Place::Text { member, key, shown }
            }
            place => place,
        })
    }
}

fn opens_value(text: &str) -> bool {
    text.strip_suffix('"').is_some_and(|before| before.trim_end().ends_with(':'))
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
