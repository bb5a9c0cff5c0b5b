//! Turns items into turns, and follows the changes that they make to tools and settings.

use std::collections::HashSet;

use ninfer_chat::{Format, Message, ReasoningEffort, Role, ToolCall};
use serde_json::Value;

use super::builtin::Builtin;
use super::tools::{self, Catalogue};
use crate::attachments;
use crate::dialects::field::Field;
use crate::dialects::files::labelled;
use crate::dialects::toolbox::Source;
use crate::dialects::tools::custom_call;
use crate::dialects::turns::{self, Age, last_turn};
use crate::dialects::{common, content, thinking};
use crate::error::Result;

pub(super) struct History {
    pub(super) messages: Vec<Message>,
    pub(super) new_media: usize,
    pub(super) catalogue: Catalogue,
    /// What the last updates ask for, in place of the request's own members.
    pub(super) effort: Option<ReasoningEffort>,
    pub(super) format: Option<Format>,
    /// The ids of calls that were passed over. Their outputs do not say that they are hosted.
    hosted_calls: HashSet<String>,
}

impl History {
    pub(super) fn new(body: &Field<'_>) -> Result<Self> {
        let mut catalogue = Catalogue::new();
        catalogue.add_all(&body.get("tools"), Source::Request)?;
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

    pub(super) fn add(&mut self, item: &Field<'_>, age: Age) -> Result<()> {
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
                *self.own_turn().reasoning_content.get_or_insert_default() += &text;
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
                let output = content::read(Role::Tool, &item.get("output"), "\n", Age::Earlier)?;
                self.messages.push(turns::result(&item.get("call_id"), output)?);
            }
            "additional_tools" => _ = self.catalogue.add_all(&item.get("tools"), Source::Update)?,
            "tool_search_output" => self.add_found_tools(item)?,
            "configuration_update" => self.configure(item)?,
            "current_time_reminder" => {
                let time = item.get("current_time").required_text()?;
                self.messages.push(Message::new(Role::Developer, format!("The time is {time}.")));
            }
            "compaction" | "compaction_summary" | "context_compaction" => {
                let note = attachments::note(
                    "a summary of the conversation so far",
                    "it was encrypted by another server",
                );
                let hides_history = item.get("encrypted_content").is_given();
                self.messages.extend(hides_history.then(|| Message::new(Role::User, note)));
            }
            "compaction_trigger" => item.lacks("compaction", |_| false)?,
            kind => self.add_vendors_item(kind, item)?,
        }
        Ok(())
    }

    fn add_message(&mut self, item: &Field<'_>, age: Age) -> Result<()> {
        let role = turns::role(&item.get("role"))?;
        let separator = if role == Role::Assistant { "" } else { "\n" };
        let turn = content::read(role, &item.get("content"), separator, age)?;
        if age == Age::New {
            self.new_media += turn.media().count();
        }
        match role {
            Role::Assistant => self.own_turn().push_parts(&turn),
            _ => self.messages.push(turn),
        }
        Ok(())
    }

    /// A call of one of the vendor's own tools, or its output. A conversation that began with the
    /// vendor holds its hosted tools' too, which are passed over.
    fn add_vendors_item(&mut self, kind: &str, item: &Field<'_>) -> Result<()> {
        let called = kind.strip_suffix("_call");
        let answered = kind.strip_suffix("_call_output");
        let id = item.first(&["call_id", "id"]);
        match called.or(answered).map(Builtin::named) {
            Some(Some(builtin)) if builtin.is_hosted(item.value) => {
                self.hosted_calls.extend(id.text()?.map(Into::into));
            }
            Some(Some(builtin)) if called.is_some() => {
                self.add_call(turns::call(&id, builtin.name(), &item.get(builtin.member()))?);
            }
            Some(Some(_)) if !self.hosted_calls.contains(id.text()?.unwrap_or_default()) => {
                let text = match item.get("output").value {
                    Value::String(text) if item.value["status"] != "failed" => text.clone(),
                    Value::String(text) => format!("failed: {text}"),
                    Value::Null => item.get("status").text()?.unwrap_or_default().into(),
                    other => other.to_string(),
                };
                self.messages.push(turns::result(&id, Message::new(Role::Tool, text))?);
            }
            Some(_) => {}
            None if kind.starts_with("mcp_") => {}
            None if ["program", "program_output", "reasoning_deadline"].contains(&kind) => {}
            None => return Err(item.unknown_kind()),
        }
        Ok(())
    }

    fn add_found_tools(&mut self, item: &Field<'_>) -> Result<()> {
        if Builtin::ToolSearch.is_hosted(item.value) {
            return self.catalogue.add_all(&item.get("tools"), Source::Update).map(drop);
        }
        let found = self.catalogue.add_all(&item.get("tools"), Source::Search)?;
        let mut text = match found.is_empty() {
            true => String::from("No tool was found."),
            false => String::from("These tools can now be called:"),
        };
        for tool in found {
            text += &format!("\n{}", tool.definition());
        }
        self.messages.push(turns::result(&item.get("call_id"), Message::new(Role::Tool, text))?);
        Ok(())
    }

    fn configure(&mut self, update: &Field<'_>) -> Result<()> {
        self.effort = thinking::effort_of(&update.get("reasoning").get("effort"))?.or(self.effort);
        let format = update.get("text").get("format");
        if format.is_given() {
            self.format = Some(common::own_format(&format)?);
        }
        self.catalogue.update(&update.get("tools"))
    }

    fn add_call(&mut self, call: ToolCall) {
        self.own_turn().tool_calls.push(call);
    }

    /// Neighbouring items of the model's are one turn.
    fn own_turn(&mut self) -> &mut Message {
        last_turn(&mut self.messages, Role::Assistant)
    }
}

/// The fullest form of it that the client has kept.
fn reasoning(item: &Field<'_>) -> Result<String> {
    let text = |member, separator| {
        let turn = content::read(Role::Assistant, &item.get(member), separator, Age::Earlier)?;
        Result::<_>::Ok(turn.content.filter(|text| !text.is_empty()))
    };
    let packed = thinking::unpack(item.get("encrypted_content").value);
    Ok(text("content", "")?.or(packed).or(text("summary", "\n\n")?).unwrap_or_default())
}
