//! The output items that a reply's blocks become.

use ninfer_generation::{FinishReason, GeneratedCall, ReplyBlock};
use serde_json::{Value, json};

use super::tools::{ToolKind, ToolRoutes};
use crate::dialects::reply_json::ReplyJson;
use crate::dialects::thinking;
use crate::dialects::tools::CustomInput;
use crate::transcript::Transcript;

/// Writes the output items of one response.
pub(super) struct OutputItems {
    /// Each item's id is a prefix, this, and its index.
    pub(super) stem: String,
    pub(super) routes: ToolRoutes,
    /// Some clients show only summaries, so the reasoning stands as its own.
    pub(super) summarises: bool,
    /// The reasoning is also given as `encrypted_content`.
    pub(super) packs_reasoning: bool,
}

impl OutputItems {
    pub(super) fn id(&self, index: usize, block: &ReplyBlock) -> String {
        let prefix = match block {
            ReplyBlock::Reasoning(_) => "rs",
            ReplyBlock::Text(_) => "msg",
            ReplyBlock::Call(_) => "fc",
        };
        format!("{prefix}_{}{index:x}", self.stem)
    }

    /// The item for a block that has only begun.
    pub(super) fn begun(&self, index: usize, block: &ReplyBlock) -> Value {
        let id = self.id(index, block);
        match block {
            ReplyBlock::Reasoning(_) => {
                json!({ "id": id, "type": "reasoning", "summary": [], "content": [] })
            }
            ReplyBlock::Text(_) => json!({
                "id": id, "type": "message", "role": "assistant", "status": "in_progress",
                "content": [],
            }),
            ReplyBlock::Call(call) => self.call(id, call, "in_progress"),
        }
    }

    /// A finished item, without its logprobs.
    pub(super) fn plain(&self, index: usize, reply: &Transcript) -> Value {
        let block = &reply.blocks[index];
        let mut item = self.begun(index, block);
        match block {
            ReplyBlock::Reasoning(text) => {
                item["content"] = json!([part("reasoning_text", text)]);
                if self.summarises {
                    item["summary"] = json!([part("summary_text", text)]);
                }
                if self.packs_reasoning {
                    item["encrypted_content"] = thinking::pack(text).into();
                }
            }
            ReplyBlock::Text(text) => {
                let is_last = index + 1 == reply.blocks.len();
                let is_cut =
                    is_last && reply.finish_reason.as_ref().is_some_and(FinishReason::is_cut);
                item["status"] = if is_cut { "incomplete" } else { "completed" }.into();
                item["content"] = json!([part("output_text", text)]);
            }
            ReplyBlock::Call(_) => item["status"] = "completed".into(),
        }
        item
    }

    /// A finished item.
    pub(super) fn whole<'a>(&self, index: usize, reply: &'a Transcript) -> ReplyJson<'a> {
        let item = self.plain(index, reply);
        let ReplyBlock::Text(text) = &reply.blocks[index] else { return item.into() };
        let part = ReplyJson::with(part("output_text", text), "logprobs", logprobs(index, reply));
        ReplyJson::with(item, "content", ReplyJson::Array(vec![part]))
    }

    fn call(&self, id: String, call: &GeneratedCall, status: &str) -> Value {
        let route = &self.routes[&call.name];
        let name = &route.name;
        let mut item = match route.kind {
            ToolKind::Function => {
                json!({ "type": "function_call", "name": name, "arguments": call.arguments })
            }
            ToolKind::Custom => {
                let input = CustomInput::whole(&call.arguments);
                json!({ "type": "custom_tool_call", "name": name, "input": input })
            }
            ToolKind::Builtin(builtin) => builtin.item(&call.arguments),
        };
        item["id"] = id.into();
        item["call_id"] = format!("call_{}", call.id).into();
        item["status"] = status.into();
        if let Some(namespace) = &route.namespace {
            item["namespace"] = namespace.as_str().into();
        }
        item
    }
}

/// A part of a message's content, or of reasoning's content or summary.
pub(super) fn part(kind: &str, text: &str) -> Value {
    match kind {
        "output_text" => json!({ "type": kind, "text": text, "annotations": [], "logprobs": [] }),
        _ => json!({ "type": kind, "text": text }),
    }
}

/// The logprobs of the block at `index`. The first message has all of the reply's, and others none.
pub(super) fn logprobs(index: usize, reply: &Transcript) -> ReplyJson<'_> {
    let first = reply.blocks.iter().position(|block| matches!(block, ReplyBlock::Text(_)));
    let count = if first == Some(index) { reply.logprobs.len() } else { 0 };
    ReplyJson::Logprobs(reply, 0..count)
}
