//! Turns the system prompt and the messages into turns, and follows the changes that they make to
//! the tools.

use ninfer_chat::{Message, ReasoningEffort, Role};
use serde_json::{Value, json};

use super::blocks;
use crate::dialects::field::JsonField;
use crate::dialects::toolbox::{ToolSource, Toolbox};
use crate::dialects::turns::{self, ContentPart, TurnAge, last_turn};
use crate::dialects::{thinking, tools};
use crate::error::Result;

/// Claude Code starts its system prompt with such a line, and changes it in every request.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
const BETWEEN_BLOCKS: &str = "\n\n";

pub(super) struct MessagesHistory {
    pub(super) messages: Vec<Message>,
    /// How many images and videos the user has just attached.
    pub(super) new_media: usize,
    pub(super) toolbox: Toolbox<()>,
    /// What the last system message that names one asks for.
    pub(super) effort: Option<ReasoningEffort>,
}

impl MessagesHistory {
    pub(super) fn read(body: &JsonField<'_>) -> Result<Self> {
        let mut history =
            Self { messages: Vec::new(), new_media: 0, toolbox: Toolbox::new(), effort: None };
        for tool in tools::list(&body.get("tools"))? {
            history.add_tool(&tool, ToolSource::Request)?;
        }
        let listed = body.get("messages");
        let turns: Vec<_> = listed.items()?.collect();
        if turns.is_empty() {
            return Err(listed.error("must have at least one message"));
        }
        let last_user = turns.iter().rposition(|turn| turn.value["role"] == "user").unwrap_or(0);
        for (index, (turn, age)) in turns.iter().zip(TurnAge::of_each(&listed)).enumerate() {
            let is_cleared = turn.value["clear_at"] == "next_user_message" && index < last_user;
            history.add_message(turn, age, is_cleared)?;
        }
        history.add_system(&body.get("system"))?;
        turns::order_results(&mut history.messages);
        Ok(history)
    }

    /// Puts the system prompt before the messages. If they begin with a system turn, the two are joined.
    fn add_system(&mut self, system: &JsonField<'_>) -> Result<()> {
        let mut later = std::mem::take(&mut self.messages).into_iter().peekable();
        for (index, part) in blocks::parts(system, TurnAge::Earlier)?.into_iter().enumerate() {
            match part {
                ContentPart::Text(text) if index == 0 && text.starts_with(BILLING_HEADER) => {
                    let rest = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
                    self.add_system_text(rest);
                }
                ContentPart::Text(text) => self.add_system_text(&text),
                media @ ContentPart::Media(_) => self.add_part(Role::System, media),
            }
        }
        if let Some(first) = later.next_if(|it| it.role == Role::System && it.media().count() == 0)
        {
            self.add_system_text(&first.content.unwrap_or_default());
        }
        self.messages.extend(later);
        Ok(())
    }

    fn add_system_text(&mut self, text: &str) {
        if !text.is_empty() {
            self.add_part(Role::System, ContentPart::Text(text.into()));
        }
    }

    /// A message that `is_cleared` no longer shows its text.
    fn add_message(&mut self, turn: &JsonField<'_>, age: TurnAge, is_cleared: bool) -> Result<()> {
        let role = turns::role(&turn.get("role"))?;
        self.effort =
            thinking::effort_of(&turn.get("output_config").get("effort"))?.or(self.effort);
        turn.get("tool_calls")
            .refuse_unless("a call in the form of Chat Completions", |it| *it == json!([]))?;
        let content = turn.get("content");
        match content.value {
            Value::String(_) if is_cleared => {}
            Value::String(text) => self.add_part(role, ContentPart::Text(text.into())),
            _ => {
                for block in content.items()? {
                    if !(is_cleared && block.kind()? == "text") {
                        self.add_block(role, &block, age)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn add_block(&mut self, role: Role, block: &JsonField<'_>, age: TurnAge) -> Result<()> {
        match block.kind()? {
            "thinking" => {
                let shown = block.get("thinking").required_text()?;
                let packed = thinking::unpack(block.get("signature").value);
                let turn = last_turn(&mut self.messages, Role::Assistant);
                append(&mut turn.reasoning_content, packed.as_deref().unwrap_or(shown));
            }
            "tool_use" => {
                let name = block.get("name").required_text()?;
                let call = turns::call(&block.get("id"), name, &block.get("input"))?;
                last_turn(&mut self.messages, Role::Assistant).tool_calls.push(call);
            }
            "tool_result" => self.add_result(block)?,
            "tool_addition" | "tool_removal" => self.change_tool(block)?,
            "compaction" => self.add_summary(block)?,
            // What the vendor's own servers did for a conversation that began there.
            "redacted_thinking" | "fallback" | "mcp_tool_listing" => {}
            kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {}
            _ => {
                for part in blocks::of_block(block, age)? {
                    if age == TurnAge::New && matches!(part, ContentPart::Media(_)) {
                        self.new_media += 1;
                    }
                    self.add_part(role, part);
                }
            }
        }
        Ok(())
    }

    fn add_result(&mut self, block: &JsonField<'_>) -> Result<()> {
        let failed = block.get("is_error").is_true()? || block.value["status"] == "failed";
        let mut result = Message::new(Role::Tool, if failed { "[tool_error]\n" } else { "" });
        let content = blocks::parts(&block.get("content"), TurnAge::Earlier)?;
        result.push_parts(&turns::turn_of(Role::Tool, content, BETWEEN_BLOCKS));
        self.messages.push(turns::result(&block.get("tool_use_id"), result)?);
        Ok(())
    }

    /// A summary stands for all that came before it.
    fn add_summary(&mut self, block: &JsonField<'_>) -> Result<()> {
        let Some(summary) = block.get("content").text()? else { return Ok(()) };
        let text = format!("A summary of the conversation so far:\n{summary}");
        self.messages = vec![Message::new(Role::User, text)];
        self.new_media = 0;
        for change in block.get("tool_changes").items()? {
            self.change_tool(&change)?;
        }
        Ok(())
    }

    fn change_tool(&mut self, change: &JsonField<'_>) -> Result<()> {
        let tool = change.get("tool");
        match tool.kind()? {
            "tool_definition" => self.add_tool(&tool.get("definition"), ToolSource::Update)?,
            "tool_reference" => {
                let added = change.kind()? == "tool_addition";
                self.toolbox.set_available(tool.get("name").required_text()?, added);
            }
            _ => {}
        }
        Ok(())
    }

    fn add_tool(&mut self, field: &JsonField<'_>, source: ToolSource) -> Result<()> {
        // The vendor's own tools come without a schema, so the model could not call them.
        if !matches!(field.kind()?, "" | "custom") {
            return Ok(());
        }
        let mut tool = tools::function(field, "input_schema")?;
        let examples = field.get("input_examples");
        if examples.items()?.len() > 0 {
            tool.parameters["examples"] = examples.value.clone();
        }
        self.toolbox.add(tool, (), source)
    }

    /// Neighbouring blocks of one role are one turn.
    fn add_part(&mut self, role: Role, part: ContentPart<'_>) {
        let turn = last_turn(&mut self.messages, role);
        match part {
            ContentPart::Text(text) if turn.ends_with_media() => turn.push_text(&text),
            ContentPart::Text(text) => append(&mut turn.content, &text),
            ContentPart::Media(media) => turn.push_media(media),
        }
    }
}

fn append(blocks: &mut Option<String>, text: &str) {
    let blocks = blocks.get_or_insert_default();
    if !blocks.is_empty() && !text.is_empty() {
        *blocks += BETWEEN_BLOCKS;
    }
    *blocks += text;
}
