//! What OpenAI's three APIs have in common.

use ninfer_chat::{Format, Media, MediaKind, Message, Role, Tool};
use serde_json::{Value, json};

use super::common::{self, ANY_COUNT, Part};
use super::field::Field;
use super::{Context, Events, check_model, now, random_id};
use crate::error::Result;
use crate::generation::{LogProb, TokenOdds, Transcript};
use crate::prepare::MOST_CHOICES;
use crate::request::{Request, Tools};

pub(super) const ALTERNATIVES: std::ops::RangeInclusive<usize> = 0..=20;

pub(super) fn body<'a>(value: &'a Value, context: &Context<'_>) -> Result<Field<'a>> {
    let body = Field::body(value)?;
    check_model(body.get("model").text()?.unwrap_or(context.model), context.model)?;
    Ok(body)
}

/// The members that Completions and Chat Completions share.
pub(super) fn request(body: &Field<'_>) -> Result<Request> {
    Ok(Request {
        format: format(body)?,
        draws: common::draws(body)?,
        max_tokens: body
            .get("max_completion_tokens")
            .or(body.get("max_tokens"))
            .integer(ANY_COUNT)?,
        stop: common::stops(&body.get("stop"))?,
        ignore_eos: body.get("ignore_eos").is_true()?,
        extra_choices: body.get("n").integer(1..=MOST_CHOICES)?.map_or(0, |n| n - 1),
        stream: body.get("stream").is_true()?,
        ..Request::default()
    })
}

/// `response_format`, or one of vLLM's members.
fn format(body: &Field<'_>) -> Result<Format> {
    let member =
        |name| body.get("structured_outputs").get(name).or(body.get(&format!("guided_{name}")));
    member("grammar").or(body.get("grammar")).lacks("a grammar", |value| value == "")?;
    let (schema, choices) = (member("json"), member("choice").texts()?);
    if let Some(pattern) = member("regex").text()? {
        Ok(Format::Regex(pattern.into()))
    } else if schema.object()?.is_some() {
        Ok(Format::Json { schema: schema.value.clone(), strict: false })
    } else if !choices.is_empty() {
        Ok(Format::Choice(choices))
    } else {
        common::format(&body.get("response_format"))
    }
}

/// A turn from a string, or from an array of parts, whose texts are joined with `separator`.
pub(super) fn content(role: Role, field: &Field<'_>, separator: &str) -> Result<Message> {
    if let Value::String(text) = field.value {
        return Ok(Message::new(role, text));
    }
    let parts = field.items().map_err(|_| field.fault("must be a string or an array of parts"))?;
    let parts = parts.map(|part| match part.kind()? {
        "" | "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            part.get("text").required_text().map(Part::Text)
        }
        "refusal" => part.get("refusal").required_text().map(Part::Text),
        "image_url" | "input_image" | "image" => media(&part, MediaKind::Image),
        "video_url" | "input_video" | "video" => media(&part, MediaKind::Video),
        _ => Err(part.unknown_kind()),
    });
    Ok(common::turn_of(role, parts.collect::<Result<Vec<_>>>()?, separator))
}

fn media<'a>(part: &Field<'a>, kind: MediaKind) -> Result<Part<'a>> {
    part.get("file_id").lacks("an uploaded file", |_| false)?;
    let named = part.get(&kind.to_string()).or(part.get(&format!("{kind}_url")));
    let source = if named.value.is_object() { named.get("url") } else { named };
    Ok(Part::Media(Media { kind, source: source.required_text()?.into() }))
}

/// `name` gives the name of the tool that a choice refers to.
pub(super) fn tools(
    body: &Field<'_>,
    offered: Vec<Tool>,
    name: impl Fn(&Field<'_>) -> Result<String>,
) -> Result<Tools> {
    let choice = body.get("tool_choice");
    let (allowed, required, named) = match choice.value.as_str() {
        _ if !choice.is_given() => (None, false, false),
        Some("auto") => (None, false, false),
        Some("none") => (Some(Vec::new()), false, false),
        Some("required" | "any") => (None, true, false),
        Some(_) => return Err(choice.fault("must be auto, none, required, or a tool")),
        None if choice.kind()? == "allowed_tools" => {
            let set = choice.get("allowed_tools").or(choice.clone());
            let names = set.get("tools").items()?.map(|tool| name(&tool));
            (
                Some(names.collect::<Result<_>>()?),
                set.get("mode").text()? == Some("required"),
                false,
            )
        }
        None => (Some(vec![name(&choice)?]), true, true),
    };
    let single = named || body.get("parallel_tool_calls").flag()? == Some(false);
    Ok(Tools { offered, allowed, required, single })
}

pub(super) fn log_probs(entries: &[LogProb]) -> Value {
    let odds = |TokenOdds { bytes, log_prob }: &TokenOdds| json!({ "token": String::from_utf8_lossy(bytes), "logprob": log_prob, "bytes": bytes });
    let entries = entries.iter().map(|LogProb { drawn, top }| {
        let mut entry = odds(drawn);
        entry["top_logprobs"] = top.iter().map(odds).collect();
        entry
    });
    entries.collect()
}

/// What surrounds the choices of Completions and Chat Completions.
pub(super) struct Envelope {
    id: String,
    created: u64,
    model: String,
    include_usage: bool,
    /// Replies to each prompt, which counts only once.
    pub(super) per_prompt: usize,
}

impl Envelope {
    pub(super) fn new(
        prefix: &str,
        body: &Field<'_>,
        request: &Request,
        model: &str,
    ) -> Result<Self> {
        Ok(Self {
            id: random_id(prefix),
            created: now(),
            model: model.into(),
            include_usage: body.get("stream_options").get("include_usage").is_true()?,
            per_prompt: request.extra_choices + 1,
        })
    }

    pub(super) fn chunk(&self, object: &str, choices: Vec<Value>) -> Value {
        let Self { id, created, model, .. } = self;
        let mut chunk = json!({ "id": id, "object": object, "created": created, "model": model });
        chunk["choices"] = choices.into();
        if self.include_usage {
            chunk["usage"] = Value::Null;
        }
        chunk
    }

    pub(super) fn whole(&self, object: &str, choices: Vec<Value>, replies: &[Transcript]) -> Value {
        let tallies = || replies.iter().map(|reply| reply.tally);
        let prompts = || tallies().step_by(self.per_prompt);
        let prompt: usize = prompts().map(|tally| tally.prompt).sum();
        let cached: usize = prompts().map(|tally| tally.cached).sum();
        let generated: usize = tallies().map(|tally| tally.generated).sum();
        let reasoning: usize = tallies().map(|tally| tally.reasoning).sum();
        let mut whole = self.chunk(object, choices);
        whole["usage"] = json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": { "cached_tokens": cached },
            "completion_tokens_details": { "reasoning_tokens": reasoning },
        });
        whole["timings"] = common::timings(replies[0].tally);
        whole
    }

    pub(super) fn close(&self, object: &str, replies: &[Transcript], events: &mut Events) {
        if self.include_usage {
            events.data(&self.whole(object, Vec::new(), replies));
        }
        events.done();
    }
}
