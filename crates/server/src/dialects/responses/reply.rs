//! A `response`, or its events.

use std::sync::Arc;

use serde_json::{Value, json};

use super::store::Record;
use super::tools::{CustomInput, Routes};
use super::{Store, input};
use crate::dialects::field::Field;
use crate::dialects::openai::log_probs;
use crate::dialects::{Events, Presenter, now, random_id};
use crate::error::ApiError;
use crate::generation::{Block, Call, End, LogProb, Transcript, Update};

pub(super) struct Responses {
    /// The response so far, without output.
    response: Value,
    routes: Routes,
    /// What to store once the output is added to it, and where.
    record: Option<(Arc<Store>, Record)>,
    /// What its items' ids are made from.
    stem: String,
    /// The items that have been added.
    items: usize,
    /// The last of them as it was added, if it has yet to be ended.
    open: Option<Value>,
    /// Its input so far, if it is a custom tool's call.
    custom: Option<CustomInput>,
    sent_log_probs: usize,
    events: usize,
}

/// How one kind of item is streamed.
struct Kind {
    /// The first part of its `delta` and `done` events' names.
    event: &'static str,
    /// The member that grows: the item's own, or for `text` that of its one content part.
    member: &'static str,
}

fn kind(item: &Value) -> Kind {
    let (event, member) = match item["type"].as_str() {
        Some("reasoning") => ("reasoning_text", "text"),
        Some("message") => ("output_text", "text"),
        Some("custom_tool_call") => ("custom_tool_call_input", "input"),
        _ => ("function_call_arguments", "arguments"),
    };
    Kind { event, member }
}

impl Responses {
    pub(super) fn new(
        response: Value,
        routes: Routes,
        record: Option<(Arc<Store>, Record)>,
    ) -> Self {
        Self {
            response,
            routes,
            record,
            stem: random_id(""),
            items: 0,
            open: None,
            custom: None,
            sent_log_probs: 0,
            events: 0,
        }
    }

    fn item(&self, index: usize, block: &Block, odds: &[LogProb]) -> Value {
        let id = |prefix| format!("{prefix}_{}{index:x}", self.stem);
        match block {
            Block::Reasoning(text) => json!({
                "id": id("rs"), "type": "reasoning", "summary": [],
                "content": [{ "type": "reasoning_text", "text": text }],
            }),
            Block::Text(text) => json!({
                "id": id("msg"), "type": "message", "role": "assistant", "status": "completed",
                "content": [{
                    "type": "output_text", "text": text, "annotations": [], "logprobs": log_probs(odds),
                }],
            }),
            Block::Call(call) => self.call(id("fc"), call),
        }
    }

    fn call(&self, id: String, call: &Call) -> Value {
        let route = &self.routes[&call.name];
        let (kind, member, text) = match route.custom {
            false => ("function_call", "arguments", call.arguments.clone()),
            true => ("custom_tool_call", "input", CustomInput::whole(&call.arguments)),
        };
        let mut item = json!({
            "id": id, "type": kind, "status": "completed", "call_id": format!("call_{}", call.id),
            "name": route.name, member: text,
        });
        if let Some(namespace) = &route.namespace {
            item["namespace"] = namespace.as_str().into();
        }
        item
    }

    /// An item as it ends up. The first message has the log-probabilities.
    fn whole_item(&self, index: usize, reply: &Transcript) -> Value {
        let first = reply.blocks.iter().position(|block| matches!(block, Block::Text(_)));
        let odds = if first == Some(index) { &reply.log_probs[..] } else { &[] };
        let mut item = self.item(index, &reply.blocks[index], odds);
        let is_cut = reply.end.as_ref().is_some_and(End::is_cut) && index + 1 == reply.blocks.len();
        if is_cut && item["type"] == "message" {
            item["status"] = "incomplete".into();
        }
        item
    }

    fn send(&mut self, name: &str, mut event: Value, events: &mut Events) {
        event["type"] = format!("response.{name}").into();
        event["sequence_number"] = self.events.into();
        self.events += 1;
        events.named(&event);
    }

    fn send_response(&mut self, name: &str, events: &mut Events) {
        self.send(name, json!({ "response": self.response }), events);
    }

    /// Sends an event about the inside of the open item.
    fn send_within(&mut self, name: &str, item: &Value, mut event: Value, events: &mut Events) {
        event["item_id"] = item["id"].clone();
        event["output_index"] = (self.items - 1).into();
        if kind(item).member == "text" {
            event["content_index"] = 0.into();
        }
        self.send(name, event, events);
    }

    fn add_item(&mut self, mut item: Value, events: &mut Events) {
        let member = kind(&item).member;
        let part = item.get_mut("content").map(|content| {
            let mut part = std::mem::replace(content, json!([]))[0].take();
            part[member] = "".into();
            part
        });
        if part.is_none() {
            item[member] = "".into();
        }
        if let Some(status) = item.get_mut("status") {
            *status = "in_progress".into();
        }
        self.send("output_item.added", json!({ "output_index": self.items, "item": item }), events);
        self.items += 1;
        if let Some(part) = part {
            self.send_within("content_part.added", &item, json!({ "part": part }), events);
        }
        self.custom = (member == "input").then(CustomInput::default);
        self.open = Some(item);
    }

    /// Adds `text` to the open item.
    fn extend_item(&mut self, text: &str, reply: &Transcript, events: &mut Events) {
        let Some(item) = self.open.take_if(|_| !text.is_empty()) else { return };
        let mut delta = json!({ "delta": text });
        if item["type"] == "message" {
            let first = std::mem::replace(&mut self.sent_log_probs, reply.log_probs.len());
            delta["logprobs"] = log_probs(&reply.log_probs[first..]);
        }
        self.send_within(&format!("{}.delta", kind(&item).event), &item, delta, events);
        self.open = Some(item);
    }

    /// Clients run a call when its item is done, so an abandoned one never is.
    fn end_item(&mut self, reply: &Transcript, events: &mut Events) {
        let Some(index) = self.items.checked_sub(1) else { return };
        if self.open.take().is_none() || reply.blocks[index].is_partial() {
            return;
        }
        let item = self.whole_item(index, reply);
        let (Kind { event, member }, part) = (kind(&item), item["content"].get(0));
        let mut done = json!({});
        for key in [member, "name", "logprobs"] {
            if let Some(value) = part.unwrap_or(&item).get(key) {
                done[key] = value.clone();
            }
        }
        self.send_within(&format!("{event}.done"), &item, done, events);
        if let Some(part) = part {
            self.send_within("content_part.done", &item, json!({ "part": part }), events);
        }
        self.send("output_item.done", json!({ "output_index": index, "item": item }), events);
    }

    /// Fills in the response, and stores it.
    fn complete(&mut self, reply: &Transcript) {
        let kept = (0..reply.blocks.len()).filter(|&at| !reply.blocks[at].is_partial());
        let output: Vec<_> = kept.map(|at| self.whole_item(at, reply)).collect();
        let (response, tally) = (&mut self.response, reply.tally);
        if reply.end.as_ref().is_some_and(End::is_cut) {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        } else {
            response["status"] = "completed".into();
            response["completed_at"] = now().into();
        }
        response["usage"] = json!({
            "input_tokens": tally.prompt,
            "input_tokens_details": { "cached_tokens": tally.cached },
            "output_tokens": tally.generated,
            "output_tokens_details": { "reasoning_tokens": tally.reasoning },
            "total_tokens": tally.prompt + tally.generated,
        });
        response["output"] = output.clone().into();
        if let Some((store, mut record)) = self.record.take() {
            let mut remember = |item| input::add(&mut record.history, &Field::body(item)?);
            output.iter().try_for_each(&mut remember).expect("every output item is an input item");
            store.insert(Record { response: response.clone(), ..record });
        }
    }
}

impl Presenter for Responses {
    fn whole(&mut self, replies: &[Transcript]) -> Value {
        self.complete(&replies[0]);
        self.response.take()
    }

    fn open(&mut self, events: &mut Events) {
        self.send_response("created", events);
        self.send_response("in_progress", events);
    }

    fn update(&mut self, _: usize, update: &Update, reply: &Transcript, events: &mut Events) {
        match update {
            Update::Block(block) => {
                if reply.blocks.len() > self.items {
                    self.end_item(reply, events);
                    self.add_item(self.item(self.items, block, &[]), events);
                }
                if let Block::Reasoning(text) | Block::Text(text) = block {
                    self.extend_item(text, reply, events);
                }
            }
            Update::Arguments(more) => {
                let input = self.custom.as_mut().zip(reply.calls().last());
                let input = input.map(|(input, call)| input.advance(&call.arguments));
                self.extend_item(input.as_ref().unwrap_or(more), reply, events);
            }
            Update::CallEnded { .. } | Update::Ended(_) => self.end_item(reply, events),
            Update::Started | Update::Prefilled(_) | Update::LogProb(_) => {}
        }
    }

    /// Codex's idle timer counts events, and not comments.
    fn keep_alive(&mut self, events: &mut Events) {
        events.keep_alive();
        self.send_response("in_progress", events);
    }

    fn close(&mut self, replies: &[Transcript], events: &mut Events) {
        self.complete(&replies[0]);
        let name = if self.response["status"] == "completed" { "completed" } else { "incomplete" };
        self.send_response(name, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        self.response["status"] = "failed".into();
        self.response["error"] = json!({ "code": error.code(), "message": error.to_string() });
        self.send_response("failed", events);
    }
}
