//! OpenAI's Chat Completions.

mod reply;

use ninfer_chat::{Message, Role, Tool};
use serde_json::{Value, json};

use super::field::Field;
use super::openai::{self, ALTERNATIVES, Envelope};
use super::{Context, Presenter, common};
use crate::error::Result;
use crate::request::{Input, Request};

pub(crate) fn read(value: &Value, context: &Context<'_>) -> Result<(Request, Box<dyn Presenter>)> {
    let body = openai::body(value, context)?;
    body.get("modalities").lacks("audio output", |value| *value == json!(["text"]))?;
    body.get("functions").lacks("the old form of tools", |value| *value == json!([]))?;
    let listed = body.get("messages");
    let mut messages: Vec<_> = listed.items()?.map(|turn| message(&turn)).collect::<Result<_>>()?;
    if messages.is_empty() {
        return Err(listed.fault("must have at least one message"));
    }
    common::order_results(&mut messages);
    let offered = common::tool_list(&body.get("tools"))?.iter().map(tool).collect::<Result<_>>()?;
    let name = |choice: &Field<'_>| Ok(choice.get("function").get("name").required_text()?.into());
    let effort = body.get("reasoning_effort").or(body.get("reasoning").get("effort"));
    let alternatives = body.get("top_logprobs").integer(ALTERNATIVES)?.unwrap_or(0);
    let request = Request {
        input: Input::Chat { messages, continued: body.get("continue_final_message").is_true()? },
        tools: openai::tools(&body, offered, name)?,
        thinking: common::thinking(&body, effort)?,
        log_probs: body.get("logprobs").is_true()?.then_some(alternatives),
        ..openai::request(&body)?
    };
    let presenter = reply::Chat {
        envelope: Envelope::new("chatcmpl-", &body, &request, context.model)?,
        sent_log_probs: request.log_probs.map(|_| vec![0; request.extra_choices + 1]),
        progress: body.get("return_progress").is_true()?,
        timings_per_token: body.get("timings_per_token").is_true()?,
    };
    Ok((request, Box::new(presenter)))
}

fn tool(field: &Field<'_>) -> Result<Tool> {
    match field.kind()? {
        "" | "function" => common::tool(&field.get("function"), "parameters"),
        _ => Err(field.unknown_kind()),
    }
}

fn message(field: &Field<'_>) -> Result<Message> {
    let role = common::role(&field.get("role"))?;
    let mut message = openai::content(role, &field.get("content"), "")?;
    if role == Role::Tool {
        return common::result(&field.get("tool_call_id"), message);
    }
    if role == Role::Assistant {
        let reasoning = field.get("reasoning_content").or(field.get("reasoning"));
        message.reasoning_content = reasoning.text()?.map(Into::into);
        for call in field.get("tool_calls").items()? {
            let function = call.get("function");
            let name = function.get("name").required_text()?;
            message.tool_calls.push(common::call(
                &call.get("id"),
                name,
                &function.get("arguments"),
            )?);
        }
    }
    Ok(message)
}
