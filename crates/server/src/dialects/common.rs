//! Members that every dialect spells alike.

use std::mem::replace;

use ninfer_chat::{Format, Media, Message, ReasoningEffort, Role, Tool, ToolCall};
use serde_json::{Map, Value, json};

use super::field::Field;
use crate::error::Result;
use crate::generation::Tally;
use crate::request::{Draws, Thinking};

pub(super) const ANY_COUNT: std::ops::RangeInclusive<usize> = 0..=u32::MAX as usize;
const MOST_STOPS: usize = 32;
const MOST_STOP_BYTES: usize = 256;
const MOST_BIASES: usize = 4096;
const MOST_TOOLS: usize = 4096;
const MOST_NAME_BYTES: usize = 1024;

pub(super) fn draws(body: &Field<'_>) -> Result<Draws> {
    body.get("repetition_penalty").lacks("a repetition penalty", |value| *value == 1.0)?;
    let top_k = match body.get("top_k").integer(-1..=i64::from(u32::MAX))? {
        None | Some(0) => None,
        Some(count) => Some(usize::try_from(count).unwrap_or(usize::MAX)),
    };
    let seed = body.get("seed").integer(i128::from(i64::MIN)..=i128::from(u64::MAX))?;
    Ok(Draws {
        temperature: body.get("temperature").number(0.0..=2.0)?,
        top_p: body.get("top_p").number(0.0..=1.0)?,
        top_k,
        min_p: body.get("min_p").number(0.0..=1.0)?,
        presence_penalty: body.get("presence_penalty").number(-2.0..=2.0)?,
        frequency_penalty: body.get("frequency_penalty").number(-2.0..=2.0)?,
        seed: seed.map(|seed| seed as u64),
        bias: bias(&body.get("logit_bias"))?,
    })
}

fn bias(field: &Field<'_>) -> Result<Vec<(u32, f32)>> {
    let Some(amounts) = field.object()? else { return Ok(Vec::new()) };
    if amounts.len() > MOST_BIASES {
        return Err(field.fault(format!("may name at most {MOST_BIASES} tokens")));
    }
    let entries = amounts.keys().map(|key| {
        let token = key.parse().map_err(|_| field.fault("must have token ids as its keys"))?;
        Ok((token, field.get(key).number(-100.0..=100.0)?.unwrap_or(0.0)))
    });
    entries.collect()
}

pub(super) fn stops(field: &Field<'_>) -> Result<Vec<String>> {
    let mut stops = field.texts()?;
    stops.retain(|stop| !stop.is_empty());
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > MOST_STOP_BYTES) {
        let limit = format!("may have at most {MOST_STOPS} strings of {MOST_STOP_BYTES} bytes");
        return Err(field.fault(limit));
    }
    Ok(stops)
}

/// `effort` is the dialect's own member for it.
pub(super) fn thinking(body: &Field<'_>, effort: Field<'_>) -> Result<Thinking> {
    let kwargs = body.get("chat_template_kwargs");
    let mut variables = kwargs.object()?.cloned().unwrap_or_default();
    variables.retain(|name, _| !["enable_thinking", "reasoning_effort"].contains(&name.as_str()));
    if let Some(preserve) = body.get("preserve_thinking").flag()? {
        variables.insert("preserve_thinking".into(), preserve.into());
    }
    let effort = effort.or(kwargs.get("reasoning_effort"));
    let named = effort.text()?.map(str::parse::<ReasoningEffort>).transpose();
    let budget = body.get("thinking_budget").integer(ANY_COUNT)?;
    let enabled = body.get("enable_thinking").or(kwargs.get("enable_thinking")).flag()?;
    Ok(Thinking {
        enabled: if budget == Some(0) { Some(false) } else { enabled },
        effort: named.map_err(|error| effort.fault(error))?,
        budget: budget.filter(|&budget| budget > 0),
        variables,
    })
}

/// The items of a list of tools.
pub(super) fn tool_list<'a>(field: &Field<'a>) -> Result<Vec<Field<'a>>> {
    let items = field.items()?;
    if items.len() > MOST_TOOLS {
        return Err(field.fault(format!("may have at most {MOST_TOOLS} tools")));
    }
    Ok(items.collect())
}

/// `schema` names the member that holds the schema of its arguments.
pub(super) fn tool(field: &Field<'_>, schema: &str) -> Result<Tool> {
    let (name, parameters) = (field.get("name"), field.get(schema));
    let text = name.required_text()?;
    let breaks_markup = |letter: char| letter.is_control() || "<>\"".contains(letter);
    if text.is_empty()
        || text.len() > MOST_NAME_BYTES
        || text.contains(breaks_markup)
        || text.trim() != text
    {
        let rule = "bytes, and no quote, angle bracket, control character or outer space";
        return Err(name.fault(format!("must have 1 to {MOST_NAME_BYTES} {rule}")));
    }
    let none = json!({ "type": "object", "properties": {} });
    Ok(Tool {
        name: text.into(),
        description: field.get("description").text()?.map(Into::into),
        parameters: parameters.object()?.map_or(none, |_| parameters.value.clone()),
        strict: field.get("strict").is_true()?,
    })
}

/// An earlier call. Arguments that are no JSON object are kept as text, since the client cannot
/// change its history, and the model should see its mistake.
pub(super) fn call(id: &Field<'_>, name: &str, arguments: &Field<'_>) -> Result<ToolCall> {
    let arguments = match arguments.value {
        Value::String(text) if text.trim().is_empty() => Map::new(),
        Value::String(text) => serde_json::from_str(text)
            .unwrap_or_else(|_| Map::from_iter([("arguments".into(), text.as_str().into())])),
        _ => arguments.object()?.cloned().unwrap_or_default(),
    };
    Ok(ToolCall { id: id.text()?.map(Into::into), name: name.into(), arguments })
}

/// Makes a tool's `message` the result of call `id`.
pub(super) fn result(id: &Field<'_>, mut message: Message) -> Result<Message> {
    message.tool_call_id = id.text()?.map(Into::into);
    Ok(message)
}

/// A piece of a turn's content.
pub(super) enum Part<'a> {
    Text(&'a str),
    Media(Media),
}

/// A turn of these parts, with `separator` between neighbouring texts.
pub(super) fn turn_of<'a>(
    role: Role,
    parts: impl IntoIterator<Item = Part<'a>>,
    separator: &str,
) -> Message {
    let (mut turn, mut gap) = (Message::new(role, ""), "");
    for part in parts {
        match part {
            Part::Text(text) => {
                turn.push_text(replace(&mut gap, separator));
                turn.push_text(text);
            }
            Part::Media(media) => {
                turn.push_media(media);
                gap = "";
            }
        }
    }
    turn
}

/// Puts each turn's results in the order of its calls, which is all that ties them in a prompt.
pub(super) fn order_results(messages: &mut [Message]) {
    for turns in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let [caller, results @ ..] = turns else { continue };
        let calls = caller.tool_calls.iter().enumerate().rev();
        let places: std::collections::HashMap<_, _> =
            calls.map(|(at, call)| (&call.id, at)).collect();
        results
            .sort_by_key(|result| places.get(&result.tool_call_id).copied().unwrap_or(usize::MAX));
    }
}

pub(super) fn role(field: &Field<'_>) -> Result<Role> {
    Ok(match field.required_text()? {
        "system" => Role::System,
        "developer" => Role::Developer,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => return Err(field.fault("must be system, developer, user, assistant or tool")),
    })
}

/// A `type`, beside a `schema` or a `json_schema` that holds one.
pub(super) fn format(field: &Field<'_>) -> Result<Format> {
    let schema = field.get("json_schema").get("schema").or(field.get("schema"));
    schema.object()?;
    let strict = field.get("json_schema").get("strict").or(field.get("strict")).is_true()?;
    match field.kind()? {
        "" | "text" => Ok(Format::Text),
        "json_object" | "json_schema" if schema.is_given() => {
            Ok(Format::Json { schema: schema.value.clone(), strict })
        }
        "json_object" => Ok(Format::Json { schema: json!({ "type": "object" }), strict }),
        "json_schema" => Err(field.fault("must have a schema")),
        _ => Err(field.unknown_kind()),
    }
}

/// In llama.cpp's form, which its clients show.
pub(super) fn timings(tally: Tally) -> Value {
    let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
    let (prompt_ms, predicted_ms) =
        (tally.prefill.as_secs_f64() * 1e3, tally.decode.as_secs_f64() * 1e3);
    let (prompt_n, intervals) = (tally.prompt - tally.cached, tally.generated.saturating_sub(1));
    let mut timings = json!({
        "cache_n": tally.cached,
        "prompt_n": prompt_n,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": ratio(prompt_ms, prompt_n as f64),
        "prompt_per_second": ratio(1e3 * prompt_n as f64, prompt_ms),
        "predicted_n": tally.generated,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": ratio(predicted_ms, intervals as f64),
        "predicted_per_second": ratio(1e3 * intervals as f64, predicted_ms),
    });
    if tally.drafts.drafted > 0 {
        timings["draft_n"] = tally.drafts.drafted.into();
        timings["draft_n_accepted"] = tally.drafts.accepted.into();
    }
    timings
}
