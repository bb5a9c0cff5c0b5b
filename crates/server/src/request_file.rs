//! A request that was saved in a file, for the command line to answer.

use std::sync::Arc;

use ninfer_chat::{AnswerFormat, Conversation, Tool};
use ninfer_sampling::SamplingSettings;
use serde_json::{Value, json};

use crate::dialects::responses::ResponseStore;
use crate::dialects::{Dialect, DialectContext, anthropic, chat, responses};
use crate::error::{ApiError, Result};
use crate::json;
use crate::request::{ApiRequest, KeyId, RequestInput, Stopping, Thinking};

/// Why a file is no request that the command line can answer. It names the member at fault.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RequestFileError(String);

/// What a body of Chat Completions, Messages or Responses asks for.
#[derive(Debug)]
pub struct RequestFile {
    /// Its turns and tools.
    pub conversation: Conversation,
    /// The last turn's text begins the reply.
    pub continued: bool,
    /// What it says about reasoning.
    pub thinking: Thinking,
    /// What it says about sampling.
    pub sampling: SamplingSettings,
    /// When the reply ends.
    pub stopping: Stopping,
}

impl RequestFile {
    /// Reads a body in any of the three dialects, or an array of messages.
    pub fn read(bytes: Vec<u8>) -> Result<Self, RequestFileError> {
        if let Err(error) = str::from_utf8(&bytes) {
            return Err(RequestFileError(format!("not UTF-8: {error}; save the file as UTF-8")));
        }
        let value = json::parse(bytes)
            .map_err(|error| RequestFileError(format!("not valid JSON: {error}")))?;
        Self::of(value).map_err(|error| RequestFileError(error.to_string()))
    }

    fn of(value: Value) -> Result<Self> {
        let mut body = if value.is_object() { value } else { json!({ "messages": value }) };
        // The model is the one on the command line, and the reply is always shown as it comes.
        body["model"] = Value::Null;
        let store = Arc::new(ResponseStore::new(0, 0));
        let context = DialectContext {
            model: "",
            store: &store,
            key: KeyId::default(),
            most_values: usize::MAX,
        };
        let (request, _) = dialect(&body)(&body, &context)?;
        refuse_what_needs_a_server(&request)?;
        refuse_missing_content(&body)?;

        let ApiRequest { input, tools, thinking, sampling, stopping, .. } = request;
        let RequestInput::Chat(chat) = input else {
            unreachable!("each of these dialects has turns")
        };
        // Tools that are already in the form that templates take reach them as they were written.
        let tools = match body["tools"].as_array() {
            Some(own) if own.len() == tools.offered.len() && own.iter().all(is_definition) => {
                own.clone()
            }
            _ => tools.offered.iter().map(Tool::definition).collect(),
        };
        let conversation = Conversation { messages: chat.messages, tools };
        Ok(Self { conversation, continued: chat.continued, thinking, sampling, stopping })
    }
}

/// In a file that was written by hand, a turn without `content` is a misspelling, and would be lost.
fn refuse_missing_content(body: &Value) -> Result<()> {
    let mut turns = body["messages"].as_array().into_iter().flatten();
    let may_lack_it =
        |turn: &Value| turn["role"] == "assistant" || !turn["output_config"].is_null();
    match turns.position(|turn| turn.get("content").is_none() && !may_lack_it(turn)) {
        Some(index) => Err(ApiError::field(format!("messages[{index}].content"), "is required")),
        None => Ok(()),
    }
}

fn is_definition(tool: &Value) -> bool {
    tool["function"].is_object()
}

/// A file has no route, so its dialect is told from members that only one of them has.
fn dialect(body: &Value) -> Dialect {
    let list = |value| Value::as_array(value).into_iter().flatten();
    let is_anthropic_block = |block: &Value| {
        let kinds = ["thinking", "redacted_thinking", "tool_use", "tool_result"];
        !block["source"].is_null() || kinds.iter().any(|kind| block["type"] == *kind)
    };
    let is_anthropic = !body["system"].is_null()
        || !body["stop_sequences"].is_null()
        || !body["output_config"].is_null()
        || list(&body["tools"]).any(|tool| !tool["input_schema"].is_null())
        || list(&body["messages"]).flat_map(|turn| list(&turn["content"])).any(is_anthropic_block);
    if body["messages"].is_null() && !body["input"].is_null() {
        responses::read
    } else if is_anthropic {
        anthropic::read
    } else {
        chat::read
    }
}

fn refuse_what_needs_a_server(request: &ApiRequest) -> Result<()> {
    let ApiRequest { tools, stopping, .. } = request;
    let clears = matches!(&request.input, RequestInput::Chat(chat) if chat.clearing.is_some());
    let features = [
        ("response_format", request.format != AnswerFormat::Text),
        ("tool_choice", tools.required || tools.allowed.is_some()),
        ("parallel_tool_calls", tools.single && !tools.offered.is_empty()),
        ("n", request.extra_choices > 0),
        ("logprobs", request.logprobs.is_some()),
        ("logit_bias", !request.logit_bias.is_empty()),
        ("max_tokens", stopping.max_tokens == Some(0)),
        ("ignore_eos", stopping.min_tokens == usize::MAX),
        ("min_tokens", stopping.min_tokens > 0),
        ("include_stop_str_in_output", stopping.keeps_string),
        ("skip_special_tokens", request.special_tokens == Some(true)),
        ("context_management", clears),
    ];
    match features.into_iter().find(|&(_, asked)| asked) {
        Some((member, _)) => {
            Err(ApiError::field(member, "this needs `ninfer serve`; leave it out"))
        }
        None => Ok(()),
    }
}
