//! A `chat.completion`, or its chunks.

use serde_json::{Value, json};

use crate::dialects::openai::{Envelope, log_probs};
use crate::dialects::{Events, Presenter, common};
use crate::error::{ApiError, Vendor};
use crate::generation::{Block, Call, End, Transcript, Update};

const CHUNK: &str = "chat.completion.chunk";

pub(super) struct Chat {
    pub(super) envelope: Envelope,
    /// If log-probabilities are wanted, how many each choice has sent.
    pub(super) sent_log_probs: Option<Vec<usize>>,
    pub(super) progress: bool,
    pub(super) timings_per_token: bool,
}

fn call(call: &Call) -> Value {
    let function = json!({ "name": call.name, "arguments": call.arguments });
    json!({ "id": format!("call_{}", call.id), "type": "function", "function": function })
}

impl Chat {
    /// `member` is the name of `message` in it.
    fn choice(&mut self, index: usize, member: &str, message: Value, reply: &Transcript) -> Value {
        let unsent = self.sent_log_probs.as_mut().map(|sent| {
            let first = std::mem::replace(&mut sent[index], reply.log_probs.len());
            json!({ "content": log_probs(&reply.log_probs[first..]), "refusal": null })
        });
        let end = reply.end.as_ref().map(End::name);
        json!({ "index": index, member: message, "logprobs": unsent, "finish_reason": end })
    }
}

impl Presenter for Chat {
    fn whole(&mut self, replies: &[Transcript]) -> Value {
        let choices = replies.iter().enumerate().map(|(index, reply)| {
            let (text, calls): (_, Vec<_>) = (reply.text(), reply.calls().map(call).collect());
            let content = (!text.is_empty() || calls.is_empty()).then_some(text);
            let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
            if let Some(reasoning) = reply.reasoning() {
                message["reasoning_content"] = reasoning.into();
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            self.choice(index, "message", message, reply)
        });
        let choices = choices.collect();
        self.envelope.whole("chat.completion", choices, replies)
    }

    fn update(&mut self, choice: usize, update: &Update, reply: &Transcript, events: &mut Events) {
        let delta = match update {
            Update::Started => json!({ "role": "assistant", "content": "" }),
            Update::Block(Block::Reasoning(text)) => json!({ "reasoning_content": text }),
            Update::Block(Block::Text(text)) => json!({ "content": text }),
            Update::Block(Block::Call(made)) => {
                let mut made = call(made);
                made["index"] = (reply.calls().count() - 1).into();
                json!({ "tool_calls": [made] })
            }
            Update::Arguments(more) => {
                let index = reply.calls().count() - 1;
                json!({ "tool_calls": [{ "index": index, "function": { "arguments": more } }] })
            }
            Update::Prefilled(_) if self.progress => json!({}),
            Update::Ended(_) => json!({}),
            Update::Prefilled(_) | Update::LogProb(_) | Update::CallEnded { .. } => return,
        };
        let choices = vec![self.choice(choice, "delta", delta, reply)];
        let (mut chunk, tally) = (self.envelope.chunk(CHUNK, choices), reply.tally);
        if let Update::Prefilled(processed) = update {
            chunk["prompt_progress"] = json!({
                "total": tally.prompt, "cache": tally.cached, "processed": processed,
                "time_ms": tally.prefill.as_millis() as u64,
            });
        }
        if self.timings_per_token || reply.end.is_some() {
            chunk["timings"] = common::timings(tally);
        }
        events.data(&chunk);
    }

    fn close(&mut self, replies: &[Transcript], events: &mut Events) {
        self.envelope.close(CHUNK, replies, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(&error.body(Vendor::OpenAi));
    }
}
