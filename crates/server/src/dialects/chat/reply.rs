//! A `chat.completion`, or its chunks.

use std::collections::HashMap;

use ninfer_generation::{FinishReason, GeneratedCall, ReplyBlock, Update};
use serde_json::{Value, json};

use crate::dialects::openai::Envelope;
use crate::dialects::reply_json::ReplyJson;
use crate::dialects::tools::CustomInput;
use crate::dialects::{EventBuffer, Presenter, common};
use crate::error::{ApiError, Vendor};
use crate::transcript::Transcript;

const CHUNK: &str = "chat.completion.chunk";

pub(super) struct ChatPresenter {
    pub(super) envelope: Envelope,
    /// By the tool's name.
    pub(super) forms: HashMap<String, CallForm>,
    /// For each choice.
    pub(super) sent: Vec<ChatCursor>,
    pub(super) logprobs: bool,
    /// llama.cpp's `return_progress`: each step of the prefill gets a chunk.
    pub(super) progress: bool,
    pub(super) timings_per_token: bool,
}

/// A call comes back in the form in which its tool was declared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallForm {
    Function,
    Custom,
    /// From `functions`, to `function_call`.
    Legacy,
}

/// How far a choice's stream has got.
#[derive(Default)]
pub(super) struct ChatCursor {
    logprobs: usize,
    calls: usize,
    custom_input: CustomInput,
}

impl ChatPresenter {
    fn call(&self, call: &GeneratedCall) -> Value {
        let id = format!("call_{}", call.id);
        let function = json!({ "name": call.name, "arguments": call.arguments });
        match self.forms[&call.name] {
            CallForm::Function => json!({ "id": id, "type": "function", "function": function }),
            CallForm::Custom => {
                let input = CustomInput::whole(&call.arguments);
                json!({ "id": id, "type": "custom", "custom": { "name": call.name, "input": input } })
            }
            CallForm::Legacy => function,
        }
    }

    fn is_legacy(&self, reply: &Transcript) -> bool {
        reply.calls().any(|call| self.forms[&call.name] == CallForm::Legacy)
    }

    fn message(&self, reply: &Transcript) -> Value {
        let text = reply.text();
        let mut calls: Vec<_> = reply.calls().map(|call| self.call(call)).collect();
        let content = (!text.is_empty() || calls.is_empty()).then_some(text);
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if let Some(reasoning) = reply.reasoning() {
            message["reasoning_content"] = reasoning.into();
        }
        if self.is_legacy(reply) {
            message["function_call"] = calls.remove(0);
        } else if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    /// The delta that begins a call.
    fn begin_call(&mut self, choice: usize, call: &GeneratedCall) -> Value {
        self.sent[choice].calls += 1;
        self.sent[choice].custom_input = CustomInput::default();
        self.call_delta(choice, call, self.call(call))
    }

    /// The delta that adds `more` to the arguments of the reply's last call.
    fn extend_call(&mut self, choice: usize, call: &GeneratedCall, more: &str) -> Value {
        let members = match self.forms[&call.name] {
            CallForm::Function => json!({ "function": { "arguments": more } }),
            CallForm::Legacy => json!({ "arguments": more }),
            CallForm::Custom => {
                let input = self.sent[choice].custom_input.advance(&call.arguments);
                json!({ "custom": { "input": input } })
            }
        };
        self.call_delta(choice, call, members)
    }

    /// Puts `members` of the reply's last call where a delta has them.
    fn call_delta(&self, choice: usize, call: &GeneratedCall, mut members: Value) -> Value {
        if self.forms[&call.name] == CallForm::Legacy {
            return json!({ "function_call": members });
        }
        members["index"] = (self.sent[choice].calls - 1).into();
        json!({ "tool_calls": [members] })
    }

    /// A choice that has `message` under the name `member`, and the logprobs that have not been sent.
    fn choice<'a>(
        &mut self,
        index: usize,
        member: &str,
        message: Value,
        reply: &'a Transcript,
    ) -> ReplyJson<'a> {
        let first = std::mem::replace(&mut self.sent[index].logprobs, reply.logprobs.len());
        let unsent = ReplyJson::Logprobs(reply, first..reply.logprobs.len());
        let logprobs = if self.logprobs {
            ReplyJson::with(json!({ "refusal": null }), "content", unsent)
        } else {
            Value::Null.into()
        };
        let finish_reason = reply.finish_reason.as_ref().map(|reason| match reason {
            FinishReason::ToolCalls if self.is_legacy(reply) => "function_call",
            _ => reason.name(),
        });
        let choice = json!({ "index": index, member: message, "finish_reason": finish_reason });
        ReplyJson::with(choice, "logprobs", logprobs)
    }
}

impl Presenter for ChatPresenter {
    fn whole(&mut self, replies: &[Transcript]) -> String {
        let mut choices = Vec::new();
        for (index, reply) in replies.iter().enumerate() {
            choices.push(self.choice(index, "message", self.message(reply), reply));
        }
        self.envelope.whole("chat.completion", choices, replies).text()
    }

    fn update(
        &mut self,
        choice: usize,
        update: &Update,
        reply: &Transcript,
        events: &mut EventBuffer,
    ) {
        let delta = match (update, reply.blocks.last()) {
            (Update::Started, _) => json!({ "role": "assistant", "content": "" }),
            (Update::Block(ReplyBlock::Reasoning(text)), _) => json!({ "reasoning_content": text }),
            (Update::Block(ReplyBlock::Text(text)), _) => json!({ "content": text }),
            (Update::Block(ReplyBlock::Call(call)), _) => self.begin_call(choice, call),
            (Update::Arguments(more), Some(ReplyBlock::Call(call))) => {
                self.extend_call(choice, call, more)
            }
            (Update::Prefilled(_), _) if self.progress => json!({}),
            (Update::Finished(_), _) => json!({}),
            _ => return,
        };
        let mut chunk = self.envelope.chunk(CHUNK);
        let usage = reply.usage;
        if let Update::Prefilled(processed) = update {
            chunk["prompt_progress"] = json!({
                "total": usage.prompt_tokens, "cache": usage.cached_tokens, "processed": processed,
                "time_ms": usage.prefill_time.as_millis() as u64,
            });
        }
        if self.timings_per_token || reply.finish_reason.is_some() {
            chunk["timings"] = common::timings(usage);
        }
        let choices = vec![self.choice(choice, "delta", delta, reply)];
        events.data(ReplyJson::with(chunk, "choices", ReplyJson::Array(choices)));
    }

    fn close(&mut self, replies: &[Transcript], events: &mut EventBuffer) {
        self.envelope.close(CHUNK, replies, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut EventBuffer) {
        events.data(error.body(Vendor::OpenAi));
    }
}
