//! Tools on offer, and the calls that a model writes.

mod arguments;
pub(crate) mod formats;
mod json;
pub(crate) mod literal;
pub(crate) mod pattern;
pub(crate) mod schema;
mod stream;
mod typing;
pub(crate) mod validate;
mod xml;

use serde_json::{Value, json};

pub(crate) use stream::Position;
pub use stream::{CallStream, Segment};

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";
pub(crate) const FUNCTION_OPEN: &str = "<function=";
pub(crate) const FUNCTION_CLOSE: &str = "</function>";
pub(crate) const PARAMETER_OPEN: &str = "<parameter=";
pub(crate) const PARAMETER_CLOSE: &str = "</parameter>";
/// The largest `maxLength` to which a grammar holds an XML value, since its lexer keeps states for
/// each letter that it counts. A strict tool's longer values are checked once they are whole.
pub(crate) const LONGEST_COUNTED_TEXT: usize = 4096;

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// What calls name it by.
    pub name: String,
    /// What it is for.
    pub description: Option<String>,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Calls must follow the schema.
    pub strict: bool,
}

impl Tool {
    /// The form in which templates take it.
    pub fn definition(&self) -> Value {
        let mut function = json!({ "name": self.name });
        if let Some(description) = &self.description {
            function["description"] = description.as_str().into();
        }
        function["parameters"] = self.parameters.clone();
        json!({ "type": "function", "function": function })
    }
}

/// How a template asks the model to write what goes between `<tool_call>` and `</tool_call>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CallStyle {
    /// `<function=NAME>`, then `<parameter=KEY>` and a value for each argument.
    Xml,
    /// An object with `name` and `arguments`.
    Json,
}

/// What some text amounts to.
#[derive(Debug)]
enum Parsed {
    /// A whole call. Its last `unread` bytes begin the next one.
    Call {
        unread: usize,
    },
    Unfinished,
    Broken,
}

/// White space between tags, or between the parts of a value.
fn is_space(letter: char) -> bool {
    matches!(letter, ' ' | '\t' | '\r' | '\n')
}
