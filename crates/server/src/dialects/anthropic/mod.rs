//! Anthropic's Messages.

mod blocks;
mod edits;
mod history;
mod reply;

use ninfer_chat::Role;
use serde_json::Value;

use self::history::History;
use super::field::Field;
use super::{Context, Presenter, common, thinking};
use crate::error::Result;
use crate::request::{Chat, Input, Request, Tools};

pub(crate) fn read(value: &Value, context: &Context<'_>) -> Result<(Request, Box<dyn Presenter>)> {
    let body = Field::body(value)?;
    body.get("compaction").lacks("compaction", |_| false)?;
    body.get("thread").lacks("a stored thread", |thread| thread["type"] == "create")?;
    let History { mut messages, new_media, toolbox, effort } = History::read(&body)?;
    let clearing = edits::read(&body.get("context_management").get("edits"), &mut messages)?;
    let continued = messages.last().is_some_and(|last| last.role == Role::Assistant);

    let config = body.get("output_config");
    let mut thinking = thinking::read(&body, config.get("effort"))?;
    thinking.effort = effort.or(thinking.effort);
    // As with the vendor, a client that does not ask gets no thinking block.
    thinking.enabled = thinking.enabled.or(thinking.effort.is_none().then_some(false));

    let request = Request {
        input: Input::Chat(Chat { messages, continued, new_media, clearing }),
        tools: choose(&body.get("tool_choice"), toolbox.finish().0)?,
        thinking,
        ..common::single_request(&body, &config.get("format").or(body.get("output_format")))?
    };
    let model = body.get("model").text()?.unwrap_or(context.model);
    let omits_thinking = body.get("thinking").get("display").text()? == Some("omitted");
    Ok((request, Box::new(reply::Messages::new(model, omits_thinking))))
}

fn choose(choice: &Field<'_>, mut tools: Tools) -> Result<Tools> {
    tools.single = choice.get("disable_parallel_tool_use").is_true()?;
    match choice.kind()? {
        "" | "auto" => {}
        "none" => tools.allowed = Some(Vec::new()),
        "any" => tools.required = true,
        "tool" => {
            tools.allowed = Some(vec![choice.get("name").required_text()?.into()]);
            tools.required = true;
            tools.single = true;
        }
        _ => return Err(choice.unknown_kind()),
    }
    Ok(tools)
}
