//! The tools on offer, and the styles in which a model calls them.

use serde_json::{Value, json};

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
