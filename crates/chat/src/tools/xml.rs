//! Calls in Qwen's XML style.

use serde_json::Map;

use super::schema::Argument;
use super::{
    CALL_CLOSE, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN, Parsed, Tool,
};
use crate::ToolCall;

/// Reads text that starts with `<function=`. Once the model has `ended` its turn, the closing tags
/// may be missing.
pub(super) fn parse(text: &str, tools: &[Tool], ended: bool) -> Parsed {
    let Some((name, mut rest)) = tag(text, FUNCTION_OPEN) else { return Parsed::Broken };
    let Some(tool) = tools.iter().find(|tool| tool.name == name) else { return Parsed::Broken };
    let mut arguments = Map::new();
    loop {
        rest = rest.trim_start();
        if rest == FUNCTION_CLOSE || rest == CALL_CLOSE || (rest.is_empty() && ended) {
            return Parsed::Call(ToolCall { id: None, name: tool.name.clone(), arguments });
        }
        if rest.is_empty() {
            return Parsed::Unfinished;
        }
        let Some((key, after)) = tag(rest, PARAMETER_OPEN) else { return Parsed::Broken };
        let Some((value, after)) = value(after) else { return Parsed::Unfinished };
        if let Some(value) = Argument::new(&tool.parameters, key).read(value)
            && arguments.insert(key.into(), value).is_some()
        {
            return Parsed::Broken;
        }
        rest = after;
    }
}

/// The name in an opening tag, and what follows the tag.
fn tag<'a>(text: &'a str, open: &str) -> Option<(&'a str, &'a str)> {
    let (name, rest) = text.strip_prefix(open)?.split_once('>')?;
    Some((name.trim().trim_matches('"'), rest))
}

/// A value may itself hold `</parameter>`: only one that markup follows ends it. The line break at
/// each end belongs to the tag.
fn value(text: &str) -> Option<(&str, &str)> {
    let (value, rest) = text.match_indices(PARAMETER_CLOSE).find_map(|(at, close)| {
        let rest = text[at + close.len()..].trim_start();
        let next = [PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE];
        (rest.is_empty() || next.iter().any(|tag| rest.starts_with(tag)))
            .then(|| (&text[..at], rest))
    })?;
    let value = value.strip_prefix('\n').unwrap_or(value);
    Some((value.strip_suffix('\n').unwrap_or(value), rest))
}
