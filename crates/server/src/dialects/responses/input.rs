//! Turns items into turns.

use std::collections::HashSet;

use ninfer_chat::{Message, Role, ToolCall};
use serde_json::{Map, Value, json};

use super::Store;
use super::tools::{self, CUSTOM_ARGUMENT};
use crate::dialects::field::Field;
use crate::dialects::openai::content;
use crate::dialects::{common, random_id};
use crate::error::Result;

/// Adds `input` to `history`, and returns its items in the form in which they are listed.
pub(super) fn read(
    input: &Field<'_>,
    store: &Store,
    history: &mut Vec<Message>,
) -> Result<Vec<Value>> {
    if let Value::String(text) = input.value {
        history.push(Message::new(Role::User, text));
        return Ok(vec![listed(json!({ "role": "user", "content": text }))]);
    }
    let mut referred = HashSet::new();
    let items = input.items()?.map(|field| {
        let item = match field.kind()? {
            "item_reference" => match field.get("id").required_text()? {
                id if referred.insert(id) => store.output_item(id)?,
                _ => return Err(field.fault("repeats an earlier reference")),
            },
            _ => {
                add(history, &field)?;
                return Ok(listed(field.value.clone()));
            }
        };
        add(history, &Field::body(&item)?)?;
        Ok(item)
    });
    items.collect()
}

pub(super) fn add(history: &mut Vec<Message>, item: &Field<'_>) -> Result<()> {
    match item.kind()? {
        "" | "message" => match common::role(&item.get("role"))? {
            Role::Assistant => {
                assistant(history).push_parts(&content(Role::Assistant, &item.get("content"), "")?);
            }
            role => history.push(content(role, &item.get("content"), "\n")?),
        },
        "reasoning" => {
            let read = |member, separator| {
                content(Role::Assistant, &item.get(member), separator)
                    .map(|turn| turn.content.unwrap_or_default())
            };
            let mut text = read("content", "")?;
            if text.is_empty() {
                text = read("summary", "\n\n")?;
            }
            *assistant(history).reasoning_content.get_or_insert_default() += &text;
        }
        "function_call" => {
            let call =
                common::call(&item.get("call_id"), &tools::name(item)?, &item.get("arguments"))?;
            assistant(history).tool_calls.push(call);
        }
        "custom_tool_call" => {
            let input = item.get("input").required_text()?;
            assistant(history).tool_calls.push(ToolCall {
                id: item.get("call_id").text()?.map(Into::into),
                name: tools::name(item)?,
                arguments: Map::from_iter([(CUSTOM_ARGUMENT.into(), input.into())]),
            });
        }
        "function_call_output" | "custom_tool_call_output" => {
            let output = content(Role::Tool, &item.get("output"), "\n")?;
            history.push(common::result(&item.get("call_id"), output)?);
        }
        // A conversation that began with the vendor holds its hosted tools' calls.
        kind if kind.ends_with("_call") => {}
        _ => return Err(item.unknown_kind()),
    }
    Ok(())
}

/// Neighbouring items of the model's are one turn.
fn assistant(history: &mut Vec<Message>) -> &mut Message {
    if history.last().is_none_or(|last| last.role != Role::Assistant) {
        history.push(Message::new(Role::Assistant, ""));
    }
    history.last_mut().expect("one was just added")
}

/// Gives an item the members that a request may leave out.
fn listed(mut item: Value) -> Value {
    if item["id"].is_null() {
        item["id"] = random_id("item_").into();
    }
    if item["type"].is_null() {
        item["type"] = "message".into();
    }
    if item["content"].is_string() {
        let kind = if item["role"] == "assistant" { "output_text" } else { "input_text" };
        item["content"] = json!([{ "type": kind, "text": item["content"] }]);
    }
    item
}
