//! Turns items into turns, and follows the changes that they make to tools and settings.

use std::collections::HashSet;

use ninfer_chat::{AnswerFormat, Message, ReasoningEffort, Role, ToolCall};
use serde_json::Value;

use super::builtin::BuiltinTool;
use super::tools::{self, ToolCatalogue};
use crate::attachments;
use crate::dialects::field::JsonField;
use crate::dialects::files::labelled;
use crate::dialects::toolbox::ToolSource;
use crate::dialects::tools::custom_call;
use crate::dialects::turns::{self, TurnAge, last_turn};
use crate::dialects::{common, content, thinking};
use crate::error::Result;

pub(super) struct ResponsesHistory {
    pub(super) messages: Vec<Message>,
    /// How many images and videos the user has just attached.
    pub(super) new_media: usize,
    pub(super) catalogue: ToolCatalogue,
    /// What the last updates ask for, in place of the request's own members.
    pub(super) effort: Option<ReasoningEffort>,
    pub(super) format: Option<AnswerFormat>,
    /// The ids of hosted tools' calls, which are skipped. Their outputs are skipped too, and can be
    /// known only by these.
    hosted_calls: HashSet<String>,
}

impl ResponsesHistory {
    pub(super) fn new(body: &JsonField<'_>) -> Result<Self> {
        let mut catalogue = ToolCatalogue::new();
        catalogue.add_all(&body.get("tools"), ToolSource::Request)?;
        let instructions = body.get("instructions").text()?.filter(|text| !text.is_empty());
        let messages = Vec::from_iter(instructions.map(|text| Message::new(Role::Developer, text)));
        Ok(Self {
            messages,
            new_media: 0,
            catalogue,
            effort: None,
            format: None,
            hosted_calls: HashSet::new(),
        })
    }

    pub(super) fn add(&mut self, item: &JsonField<'_>, age: TurnAge) -> Result<()> {
        match item.kind()? {
            "" | "message" => self.add_message(item, age)?,
            "agent_message" => {
                let label = |name| item.get(name).text();
                let labels = [("From", label("author")?), ("To", label("recipient")?)];
                let mut turn = Message::new(Role::User, labelled(&labels, ""));
                turn.push_parts(&content::read(Role::User, &item.get("content"), "\n", age)?);
                self.messages.push(turn);
            }
            "reasoning" => {
                let text = reasoning(item)?;
                *self.assistant_turn().reasoning_content.get_or_insert_default() += &text;
            }
            "function_call" => {
                let arguments = item.get("arguments");
                self.add_call(turns::call(&item.get("call_id"), &tools::name(item)?, &arguments)?);
            }
            "custom_tool_call" => {
                let input = item.get("input");
                self.add_call(custom_call(&item.get("call_id"), tools::name(item)?, &input)?);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output =
                    content::read(Role::Tool, &item.get("output"), "\n", TurnAge::Earlier)?;
                self.messages.push(turns::result(&item.get("call_id"), output)?);
            }
            "additional_tools" => {
                self.catalogue.add_all(&item.get("tools"), ToolSource::Update)?;
            }
            "tool_search_output" => self.add_found_tools(item)?,
            "configuration_update" => self.configure(item)?,
            "current_time_reminder" => {
                let time = item.get("current_time").required_text()?;
                self.messages.push(Message::new(Role::Developer, format!("The time is {time}.")));
            }
            "compaction" | "compaction_summary" | "context_compaction" => {
                if item.get("encrypted_content").is_given() {
                    let what = "a summary of the conversation so far";
                    let note = attachments::note(what, "it was encrypted by another server");
                    self.messages.push(Message::new(Role::User, note));
                }
            }
            "compaction_trigger" => item.refuse("compaction")?,
            kind => self.add_vendors_item(kind, item)?,
        }
        Ok(())
    }

    fn add_message(&mut self, item: &JsonField<'_>, age: TurnAge) -> Result<()> {
        let role = turns::role(&item.get("role"))?;
        let separator = if role == Role::Assistant { "" } else { "\n" };
        let turn = content::read(role, &item.get("content"), separator, age)?;
        if age == TurnAge::New {
            self.new_media += turn.media().count();
        }
        match role {
            Role::Assistant => self.assistant_turn().push_parts(&turn),
            _ => self.messages.push(turn),
        }
        Ok(())
    }

    /// A call of one of the vendor's own tools, or its output. A conversation that began with the
    /// vendor also holds those of its hosted tools, which are skipped.
    fn add_vendors_item(&mut self, kind: &str, item: &JsonField<'_>) -> Result<()> {
        let called = kind.strip_suffix("_call");
        let Some(tool) = called.or(kind.strip_suffix("_call_output")) else {
            let is_skipped = kind.starts_with("mcp_")
                || ["program", "program_output", "reasoning_deadline"].contains(&kind);
            return if is_skipped { Ok(()) } else { Err(item.unknown_kind()) };
        };
        let Some(builtin) = BuiltinTool::named(tool) else { return Ok(()) };

        let id = item.first_of(&["call_id", "id"]);
        if builtin.is_hosted(item.value) {
            self.hosted_calls.extend(id.text()?.map(Into::into));
        } else if called.is_some() {
            self.add_call(turns::call(&id, builtin.name(), &item.get(builtin.member()))?);
        } else if !self.hosted_calls.contains(id.text()?.unwrap_or_default()) {
            let text = match item.get("output").value {
                Value::String(text) if item.value["status"] != "failed" => text.clone(),
                Value::String(text) => format!("failed: {text}"),
                Value::Null => item.get("status").text()?.unwrap_or_default().into(),
                other => other.to_string(),
            };
            self.messages.push(turns::result(&id, Message::new(Role::Tool, text))?);
        }
        Ok(())
    }

    fn add_found_tools(&mut self, item: &JsonField<'_>) -> Result<()> {
        if BuiltinTool::ToolSearch.is_hosted(item.value) {
            self.catalogue.add_all(&item.get("tools"), ToolSource::Update)?;
            return Ok(());
        }
        let found = self.catalogue.add_all(&item.get("tools"), ToolSource::Search)?;
        let mut text = if found.is_empty() {
            String::from("No tool was found.")
        } else {
            String::from("These tools can now be called:")
        };
        for tool in found {
            text += &format!("\n{}", tool.definition());
        }
        self.messages.push(turns::result(&item.get("call_id"), Message::new(Role::Tool, text))?);
        Ok(())
    }

    fn configure(&mut self, update: &JsonField<'_>) -> Result<()> {
        self.effort = thinking::effort_of(&update.get("reasoning").get("effort"))?.or(self.effort);
        let format = update.get("text").get("format");
        if format.is_given() {
            self.format = Some(common::response_format(&format)?);
        }
        self.catalogue.update(&update.get("tools"))
    }

    fn add_call(&mut self, call: ToolCall) {
        self.assistant_turn().tool_calls.push(call);
    }

    /// Neighbouring items of the model's are one turn.
    fn assistant_turn(&mut self) -> &mut Message {
        last_turn(&mut self.messages, Role::Assistant)
    }
}

/// The text of a `reasoning` item, in the fullest form that the client has kept.
fn reasoning(item: &JsonField<'_>) -> Result<String> {
    let text = |member, separator| {
        let turn = content::read(Role::Assistant, &item.get(member), separator, TurnAge::Earlier)?;
        Result::<_>::Ok(turn.content.filter(|text| !text.is_empty()))
    };
    let packed = thinking::unpack(item.get("encrypted_content").value);
    Ok(text("content", "")?.or(packed).or(text("summary", "\n\n")?).unwrap_or_default())
}
