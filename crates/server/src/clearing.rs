//! Clears old tool results from a conversation that has grown long, as Anthropic's
//! `clear_tool_uses` edit asks.

use std::collections::HashSet;

use ninfer_chat::{Message, Role};

const CLEARED: &str = "[This result was cleared to save context.]";

/// When old tool results are cleared, and which.
#[derive(Clone, Debug)]
pub(crate) struct ToolResultClearing {
    pub(crate) trigger: ClearingTrigger,
    /// The latest calls that stay whole.
    pub(crate) keep: usize,
    /// Clearing spoils the cached prefix, so it is skipped unless it saves this many tokens.
    pub(crate) least_tokens: usize,
    /// The tools whose results are never cleared.
    pub(crate) spared_tools: HashSet<String>,
    /// The tools whose arguments are cleared too. `None` is all of them.
    pub(crate) cleared_inputs: Option<HashSet<String>>,
}

/// Results are cleared once the conversation has more than this.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ClearingTrigger {
    Tokens(usize),
    Calls(usize),
}

impl ToolResultClearing {
    /// Whether it applies to `messages`, whose prompt has `tokens`.
    pub(crate) fn is_due(&self, messages: &[Message], tokens: usize) -> bool {
        match self.trigger {
            ClearingTrigger::Tokens(most) => tokens > most,
            ClearingTrigger::Calls(most) => calls(messages) > most,
        }
    }

    /// Clears the text of the old results. Their pictures stay, since their files have been read by now.
    pub(crate) fn apply(&self, messages: &mut [Message]) {
        let old = calls(messages).saturating_sub(self.keep);
        let mut cleared = HashSet::new();
        for call in messages.iter_mut().flat_map(|turn| &mut turn.tool_calls).take(old) {
            if self.spared_tools.contains(&call.name) {
                continue;
            }
            cleared.insert(call.id.clone());
            if self.cleared_inputs.as_ref().is_none_or(|tools| tools.contains(&call.name)) {
                call.arguments.clear();
            }
        }
        for turn in messages {
            if turn.role == Role::Tool && cleared.contains(&turn.tool_call_id) {
                turn.replace_text(CLEARED);
            }
        }
    }
}

fn calls(messages: &[Message]) -> usize {
    messages.iter().map(|turn| turn.tool_calls.len()).sum()
}
