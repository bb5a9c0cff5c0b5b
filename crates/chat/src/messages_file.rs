//! The `--messages` file.

use serde_json::{Map, Value};

use crate::resources::without_bom;
use crate::{Conversation, Error, Message, Role, ToolCall};

const MEDIA: [&str; 4] = ["image", "image_url", "video", "video_url"];

impl Conversation {
    /// Reads a JSON array of messages, or an object with `messages` and `tools`.
    pub fn from_json(bytes: &[u8]) -> Result<Self, Error> {
        let text = str::from_utf8(without_bom(bytes))
            .map_err(|e| fault("not UTF-8", format!("{e}; save the file as UTF-8")))?;
        let root = serde_json::from_str(text).map_err(|e| fault("not valid JSON", e))?;
        let (messages, tools) = match root {
            Value::Array(_) => (Some(root), None),
            Value::Object(_) => {
                let mut root = Members::of(root, String::new())?;
                let members = (root.take("messages"), root.take("tools"));
                root.finish("messages and tools")?;
                members
            }
            _ => (None, None),
        };
        let tools = match tools {
            None => Vec::new(),
            Some(Value::Array(tools)) if tools.iter().all(Value::is_object) => tools,
            Some(_) => return Err(fault("tools", "must be an array of objects")),
        };
        Ok(Self { messages: each(messages, "messages", message)?, tools })
    }
}

fn message(mut members: Members) -> Result<Message, Error> {
    let name = members.string("role")?;
    let role = Role::ALL.into_iter().find(|role| Some(role.name()) == name.as_deref());
    let role = role.ok_or_else(|| {
        members.fault("role", "must be system, developer, user, assistant or tool")
    })?;
    let tool_calls = match members.take("tool_calls") {
        None => Vec::new(),
        Some(_) if role != Role::Assistant => {
            return Err(members.fault("tool_calls", "is for assistant messages only"));
        }
        calls => each(calls, &members.place("tool_calls"), tool_call)?,
    };
    let content = match members.take("content") {
        None if !tool_calls.is_empty() => None,
        Some(Value::String(text)) => Some(text),
        parts @ Some(Value::Array(_)) => {
            Some(each(parts, &members.place("content"), part)?.concat())
        }
        _ => return Err(members.fault("content", "must be a string or an array of parts")),
    };
    let reasoning_content = members.string("reasoning_content")?;
    let tool_call_id = members.string("tool_call_id")?;
    if tool_call_id.is_some() && role != Role::Tool {
        return Err(members.fault("tool_call_id", "is for tool messages only"));
    }
    members.finish("role, content, reasoning_content, tool_calls and tool_call_id")?;
    Ok(Message { role, content, reasoning_content, tool_calls, tool_call_id })
}

fn part(mut members: Members) -> Result<String, Error> {
    let implied = MEDIA.into_iter().find(|kind| members.rest.contains_key(*kind));
    match members.string("type")?.as_deref().or(implied) {
        None | Some("text") => {}
        Some(kind) if MEDIA.contains(&kind) => {
            let reason =
                format!("{kind} parts are not supported yet; this version reads text only");
            return Err(fault(members.path, reason));
        }
        Some(kind) => return Err(members.fault("type", format!("must be text, not {kind:?}"))),
    }
    let text = members.string("text")?.ok_or_else(|| members.fault("text", "is required"))?;
    members.take("media_type");
    members.finish("type and text")?;
    Ok(text)
}

fn tool_call(mut members: Members) -> Result<ToolCall, Error> {
    let id = members.string("id")?;
    let mut function = match members.take("function") {
        Some(function) => Members::of(function, members.place("function"))?,
        None => members,
    };
    let name = function.string("name")?.filter(|name| !name.is_empty());
    let name = name.ok_or_else(|| function.fault("name", "is required"))?;
    let arguments = match function.take("arguments") {
        Some(Value::Object(arguments)) => Some(arguments),
        Some(Value::String(text)) => serde_json::from_str(&text).ok(),
        _ => None,
    };
    let arguments = arguments.ok_or_else(|| {
        function.fault("arguments", "must be a JSON object, or a string that holds one")
    })?;
    Ok(ToolCall { id, name, arguments })
}

/// Reads a non-empty array of objects.
fn each<T>(
    array: Option<Value>,
    place: &str,
    read: fn(Members) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    match array {
        Some(Value::Array(items)) if !items.is_empty() => (items.into_iter().enumerate())
            .map(|(index, item)| read(Members::of(item, format!("{place}[{index}]"))?))
            .collect(),
        _ => Err(fault(place, "must be a non-empty array")),
    }
}

fn fault(place: impl Into<String>, reason: impl ToString) -> Error {
    Error::Messages { place: place.into(), reason: reason.to_string() }
}

/// The members of an object that are yet to be read. A null one counts as absent.
struct Members {
    path: String,
    rest: Map<String, Value>,
}

impl Members {
    fn of(value: Value, path: String) -> Result<Self, Error> {
        let Value::Object(mut rest) = value else { return Err(fault(path, "must be an object")) };
        rest.retain(|_, value| !value.is_null());
        Ok(Self { path, rest })
    }

    fn take(&mut self, key: &str) -> Option<Value> {
        self.rest.shift_remove(key)
    }

    fn string(&mut self, key: &str) -> Result<Option<String>, Error> {
        match self.take(key) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text)),
            Some(_) => Err(self.fault(key, "must be a string")),
        }
    }

    fn finish(self, known: &str) -> Result<(), Error> {
        match self.rest.keys().next() {
            None => Ok(()),
            Some(key) => Err(self.fault(key, format!("is unknown; the members are {known}"))),
        }
    }

    fn place(&self, key: &str) -> String {
        let dot = if self.path.is_empty() { "" } else { "." };
        format!("{}{dot}{}", self.path, key.escape_debug())
    }

    fn fault(&self, key: &str, reason: impl ToString) -> Error {
        fault(self.place(key), reason)
    }
}
