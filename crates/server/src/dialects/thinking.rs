//! The many ways to turn reasoning on and off, and the opaque form in which clients send it back.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ninfer_chat::ReasoningEffort;
use serde_json::Value;

use super::field::{JsonField, limit};
use crate::error::Result;
use crate::request::Thinking;

/// Tells what [`pack`] made from a vendor's ciphertext.
const PACKED: &str = "ninfer.1.";

/// `effort` is the dialect's own member for it.
pub(super) fn read(body: &JsonField<'_>, effort: JsonField<'_>) -> Result<Thinking> {
    let kwargs = body.get("chat_template_kwargs");
    let reasoning = body.get("reasoning");
    let mut thinking = Thinking {
        hidden: body.get("include_reasoning").flag()? == Some(false)
            || reasoning.get("exclude").is_true()?,
        variables: kwargs.object()?.cloned().unwrap_or_default(),
        ..Thinking::default()
    };
    thinking.variables.retain(|name, _| name != "enable_thinking" && name != "reasoning_effort");
    if let Some(preserve) = body.get("preserve_thinking").flag()? {
        thinking.variables.insert("preserve_thinking".into(), preserve.into());
    }

    let effort = effort
        .or(body.get("reasoning_effort"))
        .or(reasoning.get("effort"))
        .or(kwargs.get("reasoning_effort"));
    thinking.effort = effort_of(&effort)?;
    read_switch(&body.get("thinking"), &mut thinking)?;
    let flag = body.get("enable_thinking").or(kwargs.get("enable_thinking")).flag()?;
    thinking.enabled = thinking.enabled.or(flag);
    read_switch(&reasoning, &mut thinking)?;
    read_switch(&body.get("think"), &mut thinking)?;
    thinking.enabled = thinking.enabled.or(kwargs.get("thinking").value.as_bool());

    let budgets =
        ["thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget"];
    let budget = body
        .get("thinking")
        .get("budget_tokens")
        .or(reasoning.get("max_tokens"))
        .or(body.first_of(&budgets));
    match limit(&budget)? {
        Some(0) => thinking.enabled = Some(false),
        budget => thinking.budget = budget,
    }
    Ok(thinking)
}

pub(super) fn effort_of(field: &JsonField<'_>) -> Result<Option<ReasoningEffort>> {
    let name = field.text()?.map(|name| if name == "off" { "none" } else { name });
    name.map(str::parse).transpose().map_err(|error| field.error(error))
}

/// Reads a flag, a word, or an object with a `type` or `enabled`. An earlier switch wins.
fn read_switch(field: &JsonField<'_>, thinking: &mut Thinking) -> Result<()> {
    let enabled = match field.value {
        Value::Bool(enabled) => Some(*enabled),
        Value::String(word) if word == "on" || word == "off" => Some(word == "on"),
        Value::String(word) if word == "auto" => None,
        Value::String(_) => {
            thinking.effort = thinking.effort.or(effort_of(field)?);
            None
        }
        _ => match field.kind()? {
            "" | "auto" => field.get("enabled").flag()?,
            "enabled" | "adaptive" => Some(true),
            "disabled" | "between_tools" => Some(false),
            _ => return Err(field.unknown_kind()),
        },
    };
    thinking.enabled = thinking.enabled.or(enabled);
    Ok(())
}

/// Reasoning for a client to send back as it is. The vendors encrypt theirs, but it is no secret
/// here, and in this form it outlives a restart.
pub(super) fn pack(reasoning: &str) -> String {
    format!("{PACKED}{}", BASE64_URL_SAFE_NO_PAD.encode(reasoning))
}

/// `None` for anything that [`pack`] did not make.
pub(super) fn unpack(packed: &Value) -> Option<String> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(packed.as_str()?.strip_prefix(PACKED)?).ok()?;
    String::from_utf8(bytes).ok()
}
