//! Calls in Qwen's XML style.

use serde_json::Map;

use super::preview::Preview;
use super::schema::Argument;
use super::{
    CALL_CLOSE, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN, Parsed, Tool,
};
use crate::ToolCall;

/// What may follow an argument.
const AFTER_VALUE: [&str; 3] = [PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE];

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
        (rest.is_empty() || AFTER_VALUE.iter().any(|tag| rest.starts_with(tag)))
            .then(|| (&text[..at], rest))
    })?;
    Some((without_breaks(value), rest))
}

fn without_breaks(value: &str) -> &str {
    let value = value.strip_prefix('\n').unwrap_or(value);
    value.strip_suffix('\n').unwrap_or(value)
}

/// How far an unfinished call has been previewed.
#[derive(Debug, Default)]
pub(super) struct Cursor {
    /// Where the next argument's tag starts, or the open argument's value.
    at: usize,
    /// The open argument.
    key: Option<String>,
    /// The bytes from `at` on that cannot be part of its closing tag.
    certain: usize,
    /// The bytes of its value that are in the preview.
    shown: usize,
}

impl Cursor {
    /// Previews what is new in `text`, which starts with `<function=`. Gives `None` once it has to
    /// wait for more.
    pub(super) fn advance(
        &mut self,
        text: &str,
        tools: &[Tool],
        preview: &mut Preview,
    ) -> Option<()> {
        let Some(key) = &self.key else {
            let (name, arguments) = tag(text, FUNCTION_OPEN)?;
            let rest = if self.at == 0 { arguments } else { &text[self.at..] };
            let (key, rest) = tag(rest.trim_start(), PARAMETER_OPEN)?;
            preview.tool = Some(tools.iter().position(|tool| tool.name == name)?);
            *self = Self { at: text.len() - rest.len(), key: Some(key.into()), ..Self::default() };
            return Some(());
        };
        let (text, argument) =
            (&text[self.at..], Argument::new(&tools[preview.tool?].parameters, key));
        let ended;
        (self.certain, ended) = certain(text, self.certain);
        let value = without_breaks(&text[..self.certain]);
        if value.len() > self.shown && (preview.in_string || argument.stays_text(value)) {
            preview.extend(key, &value[self.shown..]);
            self.shown = value.len();
        }
        ended.then_some(())?;
        if let Some(value) = argument.read(value) {
            preview.end(key, &value);
        }
        *self = Self { at: self.at + self.certain + PARAMETER_CLOSE.len(), ..Self::default() };
        Some(())
    }
}

/// How much of `text` is surely a value, given that `from` bytes are, and whether it ends there.
fn certain(text: &str, from: usize) -> (usize, bool) {
    let ends = text[from..].match_indices('<').find_map(|(at, _)| {
        let (at, rest) = (from + at, &text[from + at..]);
        let Some(next) = rest.strip_prefix(PARAMETER_CLOSE).map(str::trim_start) else {
            return PARAMETER_CLOSE.starts_with(rest).then_some((at, false));
        };
        let ended = AFTER_VALUE.iter().any(|tag| next.starts_with(tag));
        (ended || AFTER_VALUE.iter().any(|tag| tag.starts_with(next))).then_some((at, ended))
    });
    ends.unwrap_or((text.len(), false))
}
