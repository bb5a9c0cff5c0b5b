//! The variables that a template sees, with all of the users' text shielded.

use serde_json::{Map, Value, json};

use super::jinja::Jinja;
use crate::tokenizer::shield::Shield;
use crate::{Conversation, Message, Role, THINK_CLOSE, THINK_OPEN, Tokenizer, ToolCall};

/// What a template's source shows of the messages that it can take.
#[derive(Clone, Copy)]
struct Habits {
    knows_developer: bool,
    /// It loops over parts without asking whether the content is a string, and would drop one.
    needs_parts: bool,
}

pub(super) fn build(tokenizer: &Tokenizer, conversation: &Conversation, jinja: &Jinja) -> Value {
    let shield = tokenizer.shield();
    let habits = Habits {
        knows_developer: jinja.quotes("developer"),
        needs_parts: jinja.quotes("image") && !jinja.mentions("string"),
    };
    let mut context = json!(tokenizer.named_tokens());
    context["messages"] =
        conversation.messages.iter().map(|turn| message(shield, turn, habits)).collect();
    context["tools"] = match conversation.tools.as_slice() {
        [] => Value::Null,
        tools => tools.iter().map(|tool| shielded(shield, tool)).collect(),
    };
    context["documents"] = Value::Null;
    context
}

/// Adds the variables that `context` does not have.
pub(super) fn add_variables(context: &mut Value, tokenizer: &Tokenizer, more: &Map<String, Value>) {
    for (name, value) in more {
        if context.get(name).is_none() {
            context[name] = shielded(tokenizer.shield(), value);
        }
    }
}

/// Gives each turn without `content` an empty one, and says whether there was any.
pub(super) fn fill_content(context: &mut Value) -> bool {
    let mut filled = false;
    for message in context["messages"].as_array_mut().into_iter().flatten() {
        if message["content"].is_null() {
            message["content"] = "".into();
            filled = true;
        }
    }
    filled
}

fn message(shield: &Shield, turn: &Message, habits: Habits) -> Value {
    // A template that does not know the role would refuse the turn, or silently drop it.
    let role = if turn.role == Role::Developer && !habits.knows_developer {
        Role::System
    } else {
        turn.role
    };
    let mut message = json!({ "role": role.name() });
    if habits.needs_parts || !turn.media.is_empty() {
        message["content"] = parts(shield, turn);
    } else if let Some(text) = &turn.content {
        message["content"] = opening(shield, turn, text).into();
    }
    if let Some(reasoning) = &turn.reasoning_content {
        // transformers gives it both of the names that templates use.
        message["reasoning_content"] = shield.mark(reasoning).into();
        message["thinking"] = message["reasoning_content"].clone();
    }
    if !turn.tool_calls.is_empty() {
        message["tool_calls"] =
            turn.tool_calls.iter().map(|call| tool_call(shield, call)).collect();
    }
    if let Some(id) = &turn.tool_call_id {
        message["tool_call_id"] = shield.mark(id).into();
    }
    if let Some(name) = &turn.name {
        message["name"] = shield.mark(name).into();
    }
    message
}

fn parts(shield: &Shield, turn: &Message) -> Value {
    let mut parts = Vec::new();
    for (text, media) in turn.parts() {
        if !text.is_empty() || turn.media.is_empty() {
            let is_first = parts.is_empty();
            let text = if is_first { opening(shield, turn, text) } else { shield.mark(text) };
            parts.push(json!({ "type": "text", "text": text }));
        }
        parts.extend(media.map(|media| json!({ "type": media.kind.to_string() })));
    }
    parts.into()
}

/// Clients may send the model's turn back with its reasoning block still in front. Templates look
/// for that block's tags in order to drop it, so those two stay visible.
fn opening(shield: &Shield, turn: &Message, text: &str) -> String {
    if turn.role == Role::Assistant
        && turn.reasoning_content.is_none()
        && let Some(block) = text.strip_prefix(THINK_OPEN)
        && let Some((reasoning, answer)) = block.split_once(THINK_CLOSE)
    {
        return [THINK_OPEN, &shield.mark(reasoning), THINK_CLOSE, &shield.mark(answer)].concat();
    }
    shield.mark(text)
}

fn tool_call(shield: &Shield, call: &ToolCall) -> Value {
    let mut members = Map::new();
    if let Some(id) = &call.id {
        members.insert("id".into(), id.as_str().into());
    }
    members.insert("type".into(), "function".into());
    members.insert("function".into(), json!({ "name": call.name, "arguments": call.arguments }));
    shielded(shield, &members.into())
}

fn shielded(shield: &Shield, value: &Value) -> Value {
    match value {
        Value::String(text) => shield.mark(text).into(),
        Value::Array(items) => items.iter().map(|item| shielded(shield, item)).collect(),
        Value::Object(members) => {
            members.iter().map(|(key, value)| (shield.mark(key), shielded(shield, value))).collect()
        }
        scalar => scalar.clone(),
    }
}
