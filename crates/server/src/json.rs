//! Reads JSON from clients, within a bound on the memory that this takes.

use memchr::{memchr, memchr_iter, memchr3_iter};
use serde_json::Value;

use crate::error::{ApiError, Result};

/// About what one parsed value takes, with its key and its container's spare room.
const VALUE_BYTES: usize = 2 * size_of::<Value>();

/// How large a JSON text is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct JsonSize {
    bytes: usize,
    /// An upper bound on its values. A container counts as several, for the memory that it costs.
    values: usize,
}

impl JsonSize {
    /// Counts commas and opening brackets, without parsing. Those within strings count too, escaped
    /// or not, since a call's arguments are JSON within a string.
    pub(crate) fn of(json: &[u8]) -> Self {
        let weight = |byte| match byte {
            b',' => 1,
            b'[' => 2,
            b'{' => 4,
            _ => 0,
        };
        let plain = memchr3_iter(b',', b'[', b'{', json).map(|at| weight(json[at]));
        let escaped =
            memchr_iter(b'\\', json).filter_map(|at| escaped_unit(json, at)?.try_into().ok());
        Self { bytes: json.len(), values: plain.chain(escaped.map(weight)).sum() }
    }

    /// The memory that the text takes once it is parsed.
    pub(crate) fn parsed_bytes(self) -> usize {
        self.bytes + self.values * VALUE_BYTES
    }

    /// Refuses more than `most_values`. Only a prompt far past the context has so many, so the error
    /// leads clients to shorten it: OpenAI's go by its code, and Anthropic's by its first words.
    pub(crate) fn check(self, most_values: usize) -> Result<()> {
        if self.values <= most_values {
            return Ok(());
        }
        let message = format!(
            "prompt is too long: the request has about {} JSON values, past the limit of \
             {most_values}; send fewer prompts or turns, or see --max-request-mib",
            self.values
        );
        Err(ApiError::invalid("context_length_exceeded", message))
    }
}

impl std::ops::Add for JsonSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, values: self.values + other.values }
    }
}

/// The values within `value`, and itself.
pub(crate) fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(members) => members.values().map(count_values).sum(),
        _ => 0,
    }
}

/// Parses a body, which may have a byte-order mark and lone surrogates.
pub(crate) fn parse(mut bytes: Vec<u8>) -> serde_json::Result<Value> {
    mend_surrogates(&mut bytes);
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
}

/// Replaces each lone surrogate with U+FFFD. JavaScript clients cut long tool output in the middle of
/// an emoji, and escape the half that is left. It stays in their history, so refusing it would end
/// the conversation for good.
fn mend_surrogates(json: &mut [u8]) {
    let mut at = 0;
    while let Some(found) = json.get(at..).and_then(|rest| memchr(b'\\', rest)) {
        at += found;
        match (escaped_unit(json, at), escaped_unit(json, at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 6,
            (Some(0xd800..0xe000), _) => json[at..at + 6].copy_from_slice(b"\\ufffd"),
            _ => {}
        }
        at += 2;
    }
}

/// The UTF-16 unit that a `\u` escape at this place stands for.
fn escaped_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_lone_surrogates_are_replaced() {
        let bytes = br#""\ud83d\ude00 \ud83d \ude00\ud83d\ud83d\ude00 \\ud83d""#.to_vec();
        let parsed = super::parse(bytes).unwrap();
        assert_eq!(parsed, "😀 \u{fffd} \u{fffd}\u{fffd}😀 \\ud83d");
    }
}
