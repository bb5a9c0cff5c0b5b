//! Tools as clients declare them. The model sees each as a function.

use ninfer_chat::{Tool, ToolCall};
use serde_json::{Map, Value, json};

use super::field::JsonField;
use crate::error::Result;

pub(super) const MOST_TOOLS: usize = 4096;
const MOST_NAME_BYTES: usize = 1024;
/// The one argument of a custom tool, which takes free text.
const CUSTOM_ARGUMENT: &str = "input";

/// The items of a list of tools.
pub(super) fn list<'a>(field: &JsonField<'a>) -> Result<Vec<JsonField<'a>>> {
    let items = field.items()?;
    if items.len() > MOST_TOOLS {
        return Err(field.error(format!("may have at most {MOST_TOOLS} tools")));
    }
    Ok(items.collect())
}

/// `schema` names the member that holds the schema of its arguments.
pub(super) fn function(field: &JsonField<'_>, schema: &str) -> Result<Tool> {
    let name = field.get("name");
    let parameters = field.get(schema);
    let text = name.required_text()?;
    let breaks_markup = |letter: char| letter.is_control() || "<>\"".contains(letter);
    if text.is_empty()
        || text.len() > MOST_NAME_BYTES
        || text.contains(breaks_markup)
        || text.trim() != text
    {
        let rule = "bytes, and no quote, angle bracket, control character or outer space";
        return Err(name.error(format!("must have 1 to {MOST_NAME_BYTES} {rule}")));
    }
    let none = json!({ "type": "object", "properties": {} });
    Ok(Tool {
        name: text.into(),
        description: field.get("description").text()?.map(Into::into),
        parameters: parameters.object()?.map_or(none, |_| parameters.value.clone()),
        strict: field.get("strict").is_true()?,
    })
}

/// A tool that takes free text. Its grammar is only shown to the model.
pub(super) fn custom(field: &JsonField<'_>) -> Result<Tool> {
    let format = field.get("format");
    let mut input = json!({ "type": "string" });
    if let Some(grammar) = format.get("grammar").or(format).get("definition").text()? {
        input["description"] = format!("Text that follows this grammar:\n{grammar}").into();
    }
    let parameters = json!({
        "type": "object", "properties": { CUSTOM_ARGUMENT: input }, "required": [CUSTOM_ARGUMENT],
    });
    Ok(Tool { parameters, ..function(field, "parameters")? })
}

/// An earlier call of a custom tool.
pub(super) fn custom_call(
    id: &JsonField<'_>,
    name: String,
    input: &JsonField<'_>,
) -> Result<ToolCall> {
    let arguments = Map::from_iter([(CUSTOM_ARGUMENT.into(), input.required_text()?.into())]);
    Ok(ToolCall { id: id.text()?.map(Into::into), name, arguments })
}

/// Reads a custom tool's text out of its call's arguments, as they grow.
#[derive(Default)]
pub(super) struct CustomInput {
    /// How much of the argument's JSON string has been read.
    read_bytes: usize,
    /// How much text that has given.
    text_bytes: usize,
}

impl CustomInput {
    /// A model may misname the one argument, or write several. Then the tool gets what was written,
    /// and can say what is wrong with it.
    pub(super) fn whole(arguments: &str) -> String {
        let members: Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
        let only = members.values().next().filter(|_| members.len() == 1);
        match members.get(CUSTOM_ARGUMENT).or(only) {
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
            None if members.is_empty() => String::new(),
            None => arguments.into(),
        }
    }

    /// The text that is new in `arguments`, which never end within an escape.
    pub(super) fn advance(&mut self, arguments: &str) -> String {
        let opening = format!("{{\"{CUSTOM_ARGUMENT}\":\"");
        let unread = arguments.strip_prefix(&opening).map(|text| &text[self.read_bytes..]);
        let more = if let Some(unread) = unread
            && let Ok(more) = serde_json::from_str(&format!("\"{unread}\""))
        {
            self.read_bytes += unread.len();
            more
        } else if arguments.ends_with('}') {
            // The string has ended, or is not the first argument.
            Self::whole(arguments).get(self.text_bytes..).unwrap_or_default().into()
        } else {
            String::new()
        };
        self.text_bytes += more.len();
        more
    }
}
