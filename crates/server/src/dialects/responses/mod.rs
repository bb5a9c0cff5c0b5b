//! OpenAI's Responses.

mod input;
mod reply;
mod store;
mod tools;

use ninfer_chat::{Message, Role};
use serde_json::{Value, json};

pub(crate) use store::Store;

use super::common::{self, ANY_COUNT};
use super::field::Field;
use super::openai::{self, ALTERNATIVES};
use super::{Context, Presenter, now, random_id};
use crate::error::Result;
use crate::request::{Input, Request};

pub(crate) fn read(value: &Value, context: &Context<'_>) -> Result<(Request, Box<dyn Presenter>)> {
    let body = openai::body(value, context)?;
    body.get("background").lacks("a background response", |value| *value == false)?;
    body.get("conversation").lacks("a stored conversation", |_| false)?;
    body.get("prompt").lacks("a stored prompt", |_| false)?;

    let previous = body.get("previous_response_id").text()?.map(|id| context.store.get(id));
    let previous = previous.transpose()?;
    let mut history = previous.as_ref().map_or(Vec::new(), |record| record.history.clone());
    let items = input::read(&body.get("input"), context.store, &mut history)?;
    let instructions = body.get("instructions").text()?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::Developer, text)));
    messages.extend_from_slice(&history);
    if messages.is_empty() {
        return Err(body.get("input").fault("is required"));
    }
    common::order_results(&mut messages);

    let (offered, routes) = tools::read(&body.get("tools"))?;
    let mut thinking = common::thinking(&body, body.get("reasoning").get("effort"))?;
    if let Some(inherited) = previous.and_then(|record| record.preserve_thinking.clone()) {
        thinking.variables.entry("preserve_thinking").or_insert(inherited);
    }
    let alternatives = body.get("top_logprobs").integer(ALTERNATIVES)?.unwrap_or(0);
    let included = body.get("include").texts()?;
    let log_probs =
        alternatives > 0 || included.iter().any(|it| it == "message.output_text.logprobs");
    let stored = body.get("store").flag()? != Some(false);
    let record = stored.then(|| store::Record {
        response: Value::Null,
        items,
        history,
        preserve_thinking: thinking.variables.get("preserve_thinking").cloned(),
    });
    let request = Request {
        input: Input::Chat { messages, continued: false },
        tools: openai::tools(&body, offered, tools::name)?,
        format: common::format(&body.get("text").get("format"))?,
        thinking,
        draws: common::draws(&body)?,
        max_tokens: body.get("max_output_tokens").integer(ANY_COUNT)?,
        log_probs: log_probs.then_some(alternatives),
        stream: body.get("stream").is_true()?,
        ..Request::default()
    };
    let record = record.map(|record| (context.store.clone(), record));
    let presenter = reply::Responses::new(blank(&body, context.model), routes, record);
    Ok((request, Box::new(presenter)))
}

/// A response without output, which repeats the request's settings.
fn blank(body: &Field<'_>, model: &str) -> Value {
    let mut response = json!({
        "id": random_id("resp_"), "object": "response", "created_at": now(), "model": model,
        "status": "in_progress", "error": null, "incomplete_details": null, "output": [],
        "usage": null, "background": false, "truncation": "disabled",
    });
    let defaults = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {},
        "parallel_tool_calls": true, "previous_response_id": null, "reasoning": null,
        "store": true, "temperature": null, "text": { "format": { "type": "text" } },
        "tool_choice": "auto", "tools": [], "top_p": null,
    });
    for (key, default) in defaults.as_object().into_iter().flatten() {
        let given = body.get(key);
        response[key] = if given.is_given() { given.value } else { default }.clone();
    }
    response
}
