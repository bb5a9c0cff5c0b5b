//! OpenAI's Responses.

mod builtin;
mod input;
mod items;
mod listing;
mod recall;
mod reply;
mod store;
mod tools;

use ninfer_generation::random;
use serde_json::{Value, json};

pub(crate) use listing::input_page;
pub(crate) use store::Store;

use self::input::History;
use self::items::Items;
use self::recall::Recall;
use super::field::Field;
use super::openai::{self, ALTERNATIVES};
use super::{Context, Presenter, common, now, thinking, turns};
use crate::error::Result;
use crate::request::{Chat, Input, Request, Thinking};

const PRESERVE_THINKING: &str = "preserve_thinking";

pub(crate) fn read(value: &Value, context: &Context<'_>) -> Result<(Request, Box<dyn Presenter>)> {
    let body = openai::body(value, context)?;
    refuse_hosted_features(&body)?;
    let previous = body.get("previous_response_id").text()?;
    let previous = previous.map(|id| context.store.get(context.key, id)).transpose()?;
    let previous = previous.map(|record| record.exchange.clone());

    let mut history = History::new(&body)?;
    let mut recall = Recall::new(context);
    if let Some(previous) = &previous {
        recall.replay(previous, &mut history)?;
    }
    let input = recall.read(&body.get("input"), &mut history)?;
    let History { mut messages, new_media, catalogue, effort, format, .. } = history;
    if messages.is_empty() {
        return Err(body.get("input").fault("is required"));
    }
    turns::order_results(&mut messages);

    let mut request = common::single_request(&body, &body.get("text").get("format"))?;
    let (tools, routes) = catalogue.choose(&body)?;
    request.input = Input::Chat(Chat { messages, new_media, ..Chat::default() });
    request.tools = tools;
    request.format = format.unwrap_or(request.format);
    request.thinking = reasoning(&body, previous.as_ref().and_then(|it| it.preserve_thinking))?;
    request.thinking.effort = effort.or(request.thinking.effort);
    request.recalled_bytes = recall.extent.parsed_bytes();
    let only_warms = body.get("prompt_cache_options").get("prewarm").is_true()?;
    if only_warms || body.get("generate").flag()? == Some(false) {
        request.stopping.max_tokens = Some(0);
    }
    let included = body.get("include").texts()?;
    let includes = |name: &str| included.iter().any(|it| it == name);
    let alternatives = body.get("top_logprobs").integer(ALTERNATIVES)?.unwrap_or(0);
    let logprobs = alternatives > 0 || includes("message.output_text.logprobs");
    request.logprobs = logprobs.then_some(alternatives);

    let stored = body.get("store").flag()? != Some(false);
    let draft = stored.then(|| store::Draft {
        store: context.store.clone(),
        owner: context.key,
        previous,
        input: Value::from(input).to_string(),
        preserve_thinking: request
            .thinking
            .variables
            .get(PRESERVE_THINKING)
            .and_then(Value::as_bool),
    });
    let summary = body.get("reasoning").first(&["summary", "generate_summary"]).text()?;
    let items = Items {
        stem: random::id(""),
        routes,
        summarises: summary.is_some_and(|kind| kind != "none"),
        // A client that stores nothing has no other way to send reasoning back.
        packs_reasoning: includes("reasoning.encrypted_content") || !stored,
    };
    let presenter = reply::Responses::new(blank(&body, context.model), items, draft);
    Ok((request, Box::new(presenter)))
}

fn refuse_hosted_features(body: &Field<'_>) -> Result<()> {
    body.get("background").lacks("a background response", |value| *value == false)?;
    body.get("conversation").lacks("a stored conversation", |_| false)?;
    body.get("prompt").lacks("a stored prompt", |_| false)?;
    body.get("context_management").lacks("compaction", |value| *value == json!([]))?;
    let reasoning = body.get("reasoning");
    reasoning.get("mode").lacks("this mode", |value| value == "standard")?;
    reasoning.get("experimental").get("persistent").lacks("persistent reasoning", |_| false)
}

/// `preserves` is what the previous response was asked.
fn reasoning(body: &Field<'_>, preserves: Option<bool>) -> Result<Thinking> {
    let mut thinking = thinking::read(body, body.get("reasoning").get("effort"))?;
    let preserves = match body.get("reasoning").get("context").text()? {
        Some("all_turns") => Some(true),
        Some("current_turn") => Some(false),
        _ => preserves,
    };
    if let Some(preserves) = preserves {
        thinking.variables.entry(PRESERVE_THINKING).or_insert(preserves.into());
    }
    Ok(thinking)
}

/// A response without output, which repeats the request's settings.
fn blank(body: &Field<'_>, model: &str) -> Value {
    let mut response = json!({
        "id": random::id("resp_"), "object": "response", "created_at": now(), "model": model,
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
