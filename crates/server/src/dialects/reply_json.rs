//! JSON that is written straight from a reply. As a tree of values, log-probabilities would take
//! more than ten times the memory of their text.

use std::borrow::Cow;
use std::ops::Range;

use ninfer_engine::Logprobs;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::transcript::Transcript;

/// JSON has no infinity, and OpenAI writes this for a token that is all but impossible.
const LEAST_LOGPROB: f32 = -9999.0;

pub(super) enum Json<'a> {
    Plain(Value),
    /// As the model wrote it. A [`Value`] would round long numbers.
    Raw(&'a RawValue),
    Array(Vec<Self>),
    /// An object, with one member added or replaced.
    With(Value, &'static str, Box<Self>),
    /// Some of a reply's log-probabilities, as Chat Completions and Responses list them.
    Logprobs(&'a Transcript, Range<usize>),
    /// The same in the form of Completions.
    Columns(Columns<'a>),
}

/// Tokens with their log-probabilities, which a prompt's first lacks, and their places in the text.
pub(super) struct Columns<'a> {
    pub(super) reply: &'a Transcript,
    pub(super) tokens: Vec<(u32, Option<&'a Logprobs>)>,
    pub(super) offsets: Vec<usize>,
}

impl<'a> Json<'a> {
    pub(super) fn with(object: Value, key: &'static str, member: Self) -> Self {
        Self::With(object, key, Box::new(member))
    }

    pub(super) fn text(&self) -> String {
        serde_json::to_string(self).expect("every key is a string")
    }
}

impl From<Value> for Json<'_> {
    fn from(value: Value) -> Self {
        Self::Plain(value)
    }
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Plain(value) => value.serialize(serializer),
            Self::Raw(json) => json.serialize(serializer),
            Self::Array(items) => items.serialize(serializer),
            Self::With(object, key, member) => {
                let mut map = serializer.serialize_map(None)?;
                let others = object.as_object().into_iter().flatten();
                for (name, value) in others.filter(|(name, _)| name != key) {
                    map.serialize_entry(name, value)?;
                }
                map.serialize_entry(key, member)?;
                map.end()
            }
            Self::Logprobs(reply, range) => serializer.collect_seq(
                reply.logprobs[range.clone()].iter().map(|(token, logprobs)| {
                    let top = logprobs
                        .top
                        .iter()
                        .map(|&(token, logprobs)| Entry::new(reply, token, logprobs));
                    let top_logprobs = Some(top.collect());
                    Entry { top_logprobs, ..Entry::new(reply, *token, logprobs.chosen) }
                }),
            ),
            Self::Columns(columns) => columns.serialize(serializer),
        }
    }
}

#[derive(serde::Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Self>>,
}

impl<'a> Entry<'a> {
    fn new(reply: &'a Transcript, token: u32, logprob: f32) -> Self {
        let bytes = reply.spelling(token);
        let logprob = logprob.max(LEAST_LOGPROB);
        Self { token: String::from_utf8_lossy(bytes), logprob, bytes, top_logprobs: None }
    }
}

impl Serialize for Columns<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let reply = self.reply;
        let drawn = |&(token, logprobs): &(u32, Option<&Logprobs>)| {
            logprobs.map(|logprobs| Entry::new(reply, token, logprobs.chosen).logprob)
        };
        let texts = self.tokens.iter().map(|&(id, _)| String::from_utf8_lossy(reply.spelling(id)));
        let top = self
            .tokens
            .iter()
            .map(|&(token, logprobs)| logprobs.map(|logprobs| Top { reply, token, logprobs }));
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("text_offset", &self.offsets)?;
        map.serialize_entry("token_logprobs", &Vec::from_iter(self.tokens.iter().map(drawn)))?;
        map.serialize_entry("top_logprobs", &Vec::from_iter(top))?;
        map.serialize_entry("tokens", &Vec::from_iter(texts))?;
        map.end()
    }
}

/// The likeliest tokens and the one that stands here, keyed by their text.
struct Top<'a> {
    reply: &'a Transcript,
    token: u32,
    logprobs: &'a Logprobs,
}

impl Serialize for Top<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut entries: Vec<Entry<'_>> = Vec::new();
        for &(token, logprob) in
            self.logprobs.top.iter().chain([&(self.token, self.logprobs.chosen)])
        {
            let entry = Entry::new(self.reply, token, logprob);
            // Parts of characters all read alike. The likeliest must stay, as harnesses compare with it.
            if entries.iter().all(|better| better.token != entry.token) {
                entries.push(entry);
            }
        }
        serializer.collect_map(entries.into_iter().map(|entry| (entry.token, entry.logprob)))
    }
}
