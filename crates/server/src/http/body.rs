//! A request's body: read within limits, then parsed.

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::App;
use crate::error::{ApiError, Result};

/// A request's share of the memory for bodies. It is taken as bytes arrive, so that a client that
/// only promises them holds nothing.
#[derive(Default)]
pub(super) struct Room(Option<OwnedSemaphorePermit>);

impl Room {
    pub(super) fn grow(&mut self, app: &App, bytes: usize) -> Result<()> {
        let more = app.body_bytes.clone().try_acquire_many_owned(bytes as u32);
        match (&mut self.0, more.or(Err(ApiError::Overloaded))?) {
            (Some(held), more) => held.merge(more),
            (none, more) => *none = Some(more),
        }
        Ok(())
    }
}

pub(super) async fn read(app: &App, body: Body) -> Result<(Vec<u8>, Room)> {
    let limit = app.settings().max_request_bytes;
    if body.size_hint().lower() > limit as u64 {
        return Err(ApiError::TooLarge(limit));
    }
    let (mut bytes, mut room) = (Vec::new(), Room::default());
    let mut chunks = body.into_data_stream();
    let patience = app.settings().client_timeout;
    while let Some(chunk) = timeout(patience, chunks.next()).await.or(Err(ApiError::SlowBody))? {
        let chunk =
            chunk.map_err(|_| ApiError::invalid("invalid_json", "the body was cut short"))?;
        if bytes.len() + chunk.len() > limit {
            return Err(ApiError::TooLarge(limit));
        }
        room.grow(app, chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, room))
}

pub(super) fn parse(mut bytes: Vec<u8>) -> Result<Value> {
    mend_surrogates(&mut bytes);
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|error| {
        ApiError::invalid("invalid_json", format!("the body is not valid JSON: {error}"))
    })
}

/// JavaScript clients cut long tool output in the middle of an emoji, and escape the half that is
/// left. It stays in their history, so refusing it would end the conversation for good.
fn mend_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(found) = json.get(at..).and_then(|rest| rest.iter().position(|&b| b == b'\\')) {
        at += found;
        match (unit(json, at), unit(json, at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 6,
            (Some(0xd800..0xe000), _) => json[at..at + 6].copy_from_slice(b"\\ufffd"),
            _ => {}
        }
        at += 2;
    }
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
