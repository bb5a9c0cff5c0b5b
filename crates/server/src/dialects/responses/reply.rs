//! A `response`, or its events.

use ninfer_generation::{FinishReason, ReplyBlock, Update};
use serde_json::{Value, json};

use super::items::{self, Items, part};
use super::store::Draft;
use super::tools::Kind;
use crate::dialects::reply_json::Json;
use crate::dialects::tools::CustomInput;
use crate::dialects::{Events, Presenter, now};
use crate::error::ApiError;
use crate::json::Extent;
use crate::transcript::Transcript;

pub(super) struct Responses {
    /// The response so far, without output.
    response: Value,
    items: Items,
    draft: Option<Draft>,
    held_bytes: usize,
    /// The items that have been added.
    added: usize,
    /// The last of them, if it has yet to be ended.
    open: Option<Open>,
    sent_logprobs: usize,
    events: usize,
}

struct Open {
    id: String,
    tracks: &'static [Track],
    /// Its input so far, if it is a custom tool's call.
    custom_input: CustomInput,
}

/// A text within an item that grows as it is streamed.
struct Track {
    /// The first part of its `delta` and `done` events' names.
    event: &'static str,
    /// What the `done` event calls the whole text.
    member: &'static str,
    /// The part that holds it, unless the item does so itself.
    part: Option<Part>,
}

struct Part {
    kind: &'static str,
    /// The first part of its `added` and `done` events' names.
    event: &'static str,
    /// The member that gives its place in the item.
    index: &'static str,
}

const fn content(kind: &'static str) -> Track {
    let part = Part { kind, event: "content_part", index: "content_index" };
    Track { event: kind, member: "text", part: Some(part) }
}

const MESSAGE: &[Track] = &[content("output_text")];
const REASONING: &[Track] = &[
    content("reasoning_text"),
    Track {
        event: "reasoning_summary_text",
        member: "text",
        part: Some(Part {
            kind: "summary_text",
            event: "reasoning_summary_part",
            index: "summary_index",
        }),
    },
];
const FUNCTION: &[Track] =
    &[Track { event: "function_call_arguments", member: "arguments", part: None }];
const CUSTOM: &[Track] = &[Track { event: "custom_tool_call_input", member: "input", part: None }];

impl Responses {
    pub(super) fn new(response: Value, items: Items, draft: Option<Draft>) -> Self {
        let continued = draft.as_ref().and_then(|draft| draft.previous.as_ref());
        let held_bytes = Extent::of(response.to_string().as_bytes()).parsed_bytes()
            + draft.as_ref().map_or(0, |draft| draft.input.len())
            + continued.map_or(0, |previous| previous.conversation_bytes);
        Self {
            response,
            items,
            draft,
            held_bytes,
            added: 0,
            open: None,
            sent_logprobs: 0,
            events: 0,
        }
    }

    /// Makes `members` the next event.
    fn event(&mut self, name: &str, mut members: Value) -> Value {
        members["type"] = format!("response.{name}").into();
        members["sequence_number"] = self.events.into();
        self.events += 1;
        members
    }

    /// The same, for an event about a track of the open item.
    fn track_event(&mut self, open: &Open, track: &Track, name: &str, mut members: Value) -> Value {
        members["item_id"] = open.id.as_str().into();
        members["output_index"] = (self.added - 1).into();
        if let Some(part) = &track.part {
            members[part.index] = 0.into();
        }
        self.event(name, members)
    }

    fn send_response(&mut self, name: &str, events: &mut Events) {
        events.named(self.event(name, json!({ "response": self.response })));
    }

    fn add_item(&mut self, block: &ReplyBlock, events: &mut Events) {
        let index = self.added;
        self.added += 1;
        let item = self.items.begun(index, block);
        events
            .named(self.event("output_item.added", json!({ "output_index": index, "item": item })));
        let tracks = match block {
            ReplyBlock::Reasoning(_) if self.items.summarises => REASONING,
            ReplyBlock::Reasoning(_) => &REASONING[..1],
            ReplyBlock::Text(_) => MESSAGE,
            ReplyBlock::Call(call) => match self.items.routes[&call.name].kind {
                Kind::Function => FUNCTION,
                Kind::Custom => CUSTOM,
                Kind::Builtin(_) => &[],
            },
        };
        let open =
            Open { id: self.items.id(index, block), tracks, custom_input: CustomInput::default() };
        for track in tracks {
            let Some(Part { kind, event, .. }) = track.part else { continue };
            let members = json!({ "part": part(kind, "") });
            events.named(self.track_event(&open, track, &format!("{event}.added"), members));
        }
        self.open = Some(open);
    }

    /// Adds `more` to the open item, which is the reply's last block.
    fn extend_item(&mut self, more: &str, reply: &Transcript, events: &mut Events) {
        let Some(mut open) = self.open.take() else { return };
        let block = &reply.blocks[self.added - 1];
        let more = match block {
            ReplyBlock::Call(call) if self.items.routes[&call.name].kind == Kind::Custom => {
                &open.custom_input.advance(&call.arguments)
            }
            _ => more,
        };
        for track in open.tracks.iter().filter(|_| !more.is_empty()) {
            let name = format!("{}.delta", track.event);
            let event = self.track_event(&open, track, &name, json!({ "delta": more }));
            if let ReplyBlock::Text(_) = block {
                let first = std::mem::replace(&mut self.sent_logprobs, reply.logprobs.len());
                let unsent = Json::Logprobs(reply, first..reply.logprobs.len());
                events.named(Json::with(event, "logprobs", unsent));
            } else {
                events.named(event);
            }
        }
        self.open = Some(open);
    }

    /// Clients run a call when its item is done, so an abandoned one never is.
    fn end_item(&mut self, reply: &Transcript, events: &mut Events) {
        let Some(open) = self.open.take() else { return };
        let index = self.added - 1;
        let block = &reply.blocks[index];
        if block.is_partial() {
            return;
        }
        let item = self.items.plain(index, reply);
        let scored = |object: Value| match block {
            ReplyBlock::Text(_) => Json::with(object, "logprobs", items::logprobs(index, reply)),
            _ => object.into(),
        };
        for track in open.tracks {
            let done = match block {
                ReplyBlock::Reasoning(text) | ReplyBlock::Text(text) => json!({ "text": text }),
                ReplyBlock::Call(_) => {
                    json!({ track.member: item[track.member], "name": item["name"] })
                }
            };
            let text = done["text"].as_str().unwrap_or_default().to_owned();
            let name = format!("{}.done", track.event);
            events.named(scored(self.track_event(&open, track, &name, done)));
            if let Some(Part { kind, event, .. }) = track.part {
                let event = self.track_event(&open, track, &format!("{event}.done"), json!({}));
                events.named(Json::with(event, "part", scored(part(kind, &text))));
            }
        }
        let event = self.event("output_item.done", json!({ "output_index": index }));
        events.named(Json::with(event, "item", self.items.whole(index, reply)));
    }

    /// The finished response, which is stored too.
    fn complete<'a>(&mut self, reply: &'a Transcript) -> Json<'a> {
        let mut response = self.response.take();
        let usage = reply.usage;
        if reply.finish_reason.as_ref().is_some_and(FinishReason::is_cut) {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        } else {
            response["status"] = "completed".into();
            response["completed_at"] = now().into();
        }
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": { "cached_tokens": usage.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": { "reasoning_tokens": usage.reasoning_tokens },
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        });
        let id = response["id"].as_str().unwrap_or_default().to_owned();
        let kept = || (0..reply.blocks.len()).filter(|&at| !reply.blocks[at].is_partial());
        let with_output = |response| {
            let output = kept().map(|at| self.items.whole(at, reply)).collect();
            Json::with(response, "output", Json::Array(output))
        };
        if let Some(draft) = self.draft.take() {
            let output: Value = kept().map(|at| self.items.plain(at, reply)).collect();
            let text = with_output(response.clone()).text();
            response["store"] = draft.save(&id, text, &self.items.stem, output.to_string()).into();
        }
        with_output(response)
    }
}

impl Presenter for Responses {
    fn whole(&mut self, replies: &[Transcript]) -> String {
        self.complete(&replies[0]).text()
    }

    fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    fn open(&mut self, events: &mut Events) {
        self.send_response("created", events);
        self.send_response("in_progress", events);
    }

    fn update(&mut self, _: usize, update: &Update, reply: &Transcript, events: &mut Events) {
        match update {
            Update::Block(block) => {
                if reply.blocks.len() > self.added {
                    self.end_item(reply, events);
                    self.add_item(block, events);
                }
                if let ReplyBlock::Reasoning(text) | ReplyBlock::Text(text) = block {
                    self.extend_item(text, reply, events);
                }
            }
            Update::Arguments(more) => self.extend_item(more, reply, events),
            Update::CallEnded { .. } | Update::Finished(_) => self.end_item(reply, events),
            Update::Started | Update::Prefilled(_) | Update::Token(_) => {}
            Update::PromptLogprobs(_) | Update::Logprobs(..) => {}
        }
    }

    /// Codex's idle timer counts events, and not comments.
    fn keep_alive(&mut self, events: &mut Events) {
        events.keep_alive();
        self.send_response("in_progress", events);
    }

    fn close(&mut self, replies: &[Transcript], events: &mut Events) {
        let is_cut = replies[0].finish_reason.as_ref().is_some_and(FinishReason::is_cut);
        let event = self.event(if is_cut { "incomplete" } else { "completed" }, json!({}));
        events.named(Json::with(event, "response", self.complete(&replies[0])));
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        self.response["status"] = "failed".into();
        self.response["error"] = json!({ "code": error.code(), "message": error.to_string() });
        self.send_response("failed", events);
    }
}
