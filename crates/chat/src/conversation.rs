//! What a prompt is made from.

use serde_json::{Map, Value};

/// The turns so far, and the tools on offer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// Oldest first.
    pub messages: Vec<Message>,
    /// Tool definitions, which reach the template unchanged.
    pub tools: Vec<Value>,
}

impl Conversation {
    /// One user turn.
    pub fn from_prompt(text: impl Into<String>) -> Self {
        Self { messages: vec![Message::new(Role::User, text)], tools: Vec::new() }
    }
}

/// One turn.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// `None` only in a turn that has nothing but tool calls.
    pub content: Option<String>,
    /// What the model thought before it answered.
    pub reasoning_content: Option<String>,
    /// The calls of an assistant turn.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool turn answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A turn of plain text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: Some(content.into()),
            reasoning_content: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }
}

/// The speaker of a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Standing instructions.
    System,
    /// The same as `System`, unless the template tells them apart.
    Developer,
    /// The person or agent that asks.
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    Tool,
}

impl Role {
    pub(crate) const ALL: [Self; 5] =
        [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// A call that the model made in an earlier turn.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// What the result's `tool_call_id` refers to.
    pub id: Option<String>,
    /// The function.
    pub name: String,
    /// In the order written.
    pub arguments: Map<String, Value>,
}
