//! The edits in `context_management`, which thin a long conversation out.

use std::collections::HashSet;

use ninfer_chat::{Message, Role};
use serde_json::Value;

use crate::clearing::{ClearingTrigger, ToolResultClearing};
use crate::dialects::common::ANY_COUNT;
use crate::dialects::field::JsonField;
use crate::error::Result;

/// The vendor's defaults.
const TRIGGER_TOKENS: usize = 100_000;
const KEPT_CALLS: usize = 3;
const KEPT_THINKING_TURNS: usize = 1;

/// Clears old reasoning at once. Whether tool results are cleared depends on the prompt's length, so
/// that is left to the caller.
pub(super) fn read(
    edits: &JsonField<'_>,
    messages: &mut [Message],
) -> Result<Option<ToolResultClearing>> {
    let mut clearing = None;
    let mut thinking_turns = None;
    for edit in edits.items()? {
        match edit.kind()? {
            kind if kind.starts_with("clear_thinking_") => {
                let keep = edit.get("keep");
                let all = keep.value == "all" || keep.value["type"] == "all";
                let turns = keep.get("value").integer(ANY_COUNT)?.unwrap_or(KEPT_THINKING_TURNS);
                thinking_turns = (!all).then_some(turns);
            }
            kind if kind.starts_with("clear_tool_uses_") => clearing = Some(tool_uses(&edit)?),
            _ => return Err(edit.unknown_kind()),
        }
    }
    if let Some(turns) = thinking_turns {
        clear_thinking(messages, turns);
    }
    Ok(clearing)
}

/// Keeps the reasoning of only the last `keep` turns that have any. In the vendor's sense, a turn
/// runs from the user's words through any number of calls.
fn clear_thinking(messages: &mut [Message], keep: usize) {
    let turns = messages.chunk_by_mut(|_, next| next.role != Role::User).rev();
    let reasoned = turns.filter(|turn| turn.iter().any(|it| it.reasoning_content.is_some()));
    for message in reasoned.skip(keep).flatten() {
        message.reasoning_content = None;
    }
}

fn tool_uses(edit: &JsonField<'_>) -> Result<ToolResultClearing> {
    let count = |name| edit.get(name).get("value").integer(ANY_COUNT);
    let trigger = count("trigger")?.unwrap_or(TRIGGER_TOKENS);
    let inputs = edit.get("clear_tool_inputs");
    Ok(ToolResultClearing {
        trigger: match edit.get("trigger").kind()? {
            "tool_uses" => ClearingTrigger::Calls(trigger),
            _ => ClearingTrigger::Tokens(trigger),
        },
        keep: count("keep")?.unwrap_or(KEPT_CALLS),
        least_tokens: count("clear_at_least")?.unwrap_or(0),
        spared_tools: edit.get("exclude_tools").texts()?.into_iter().collect(),
        cleared_inputs: match inputs.value {
            Value::Bool(true) => None,
            Value::Bool(false) => Some(HashSet::new()),
            _ => Some(inputs.texts()?.into_iter().collect()),
        },
    })
}
