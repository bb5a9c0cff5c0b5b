//! The `--messages` file.

use serde_json::{Map, Value};

use crate::resources::without_bom;
use crate::{Conversation, Error, Media, MediaKind, Message, Role, ToolCall};

/// Each is a part's type, and the name of its source.
const MEDIA: [(&str, MediaKind); 4] = [
    ("image", MediaKind::Image),
    ("image_url", MediaKind::Image),
    ("video", MediaKind::Video),
    ("video_url", MediaKind::Video),
];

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
    let mut turn = Message::new(role, "");
    match members.take("content") {
        None if !tool_calls.is_empty() => turn.content = None,
        Some(Value::String(text)) => turn.content = Some(text),
        parts @ Some(Value::Array(_)) => {
            for part in each(parts, &members.place("content"), part)? {
                match part {
                    Part::Text(text) => turn.push_text(&text),
                    Part::Media(media) => turn.push_media(media),
                }
            }
        }
        _ => return Err(members.fault("content", "must be a string or an array of parts")),
    }
    let reasoning_content = members.string("reasoning_content")?;
    let tool_call_id = members.string("tool_call_id")?;
    if tool_call_id.is_some() && role != Role::Tool {
        return Err(members.fault("tool_call_id", "is for tool messages only"));
    }
    members.finish("role, content, reasoning_content, tool_calls and tool_call_id")?;
    Ok(Message { reasoning_content, tool_calls, tool_call_id, ..turn })
}

enum Part {
    Text(String),
    Media(Media),
}

fn part(mut members: Members) -> Result<Part, Error> {
    let implied = MEDIA.into_iter().map(|(key, _)| key).find(|key| members.rest.contains_key(*key));
    let named = members.string("type")?;
    let key = named.as_deref().or(implied).unwrap_or("text");
    let part = match MEDIA.into_iter().find(|(name, _)| *name == key) {
        Some((_, kind)) => Part::Media(Media { kind, source: source(&mut members, key)?.into() }),
        None if key == "text" => {
            Part::Text(members.string(key)?.ok_or_else(|| members.fault(key, "is required"))?)
        }
        None => {
            let rule = format!("must be text, image, image_url, video or video_url, not {key:?}");
            return Err(members.fault("type", rule));
        }
    };
    members.take("media_type");
    members.finish(&format!("type and {key}"))?;
    Ok(part)
}

/// Reads a string, or the `url` of an object, where OpenAI's clients also put a `detail`.
fn source(members: &mut Members, key: &str) -> Result<String, Error> {
    let source = match members.take(key) {
        Some(Value::Object(mut object)) => object.remove("url"),
        other => other,
    };
    match source {
        Some(Value::String(source)) if !source.is_empty() => Ok(source),
        _ => Err(members.fault(key, "must be a path, a URL or a data URI, or have one as its url")),
    }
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
