//! Anthropic's Messages.

mod reply;

use ninfer_chat::{Message, Role, Tool};
use serde_json::Value;

use super::common::{self, ANY_COUNT};
use super::field::Field;
use super::{Context, Presenter};
use crate::error::Result;
use crate::request::{Input, Request, Thinking, Tools};

/// Claude Code starts its system prompt with such a line, and changes it in every request.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
const BETWEEN_BLOCKS: &str = "\n\n";

pub(crate) fn read(value: &Value, context: &Context<'_>) -> Result<(Request, Box<dyn Presenter>)> {
    let body = Field::body(value)?;
    let messages = messages(&body)?;
    let continued = messages.last().is_some_and(|last| last.role == Role::Assistant);
    let format = body.get("output_config").get("format").or(body.get("output_format"));
    let request = Request {
        input: Input::Chat { messages, continued },
        tools: tools(&body)?,
        format: common::format(&format)?,
        thinking: thinking(&body)?,
        draws: common::draws(&body)?,
        max_tokens: body.get("max_tokens").integer(ANY_COUNT)?,
        stop: common::stops(&body.get("stop_sequences"))?,
        stream: body.get("stream").is_true()?,
        ..Request::default()
    };
    let model = body.get("model").text()?.unwrap_or(context.model);
    Ok((request, Box::new(reply::Messages::new(model))))
}

fn thinking(body: &Field<'_>) -> Result<Thinking> {
    let mut thinking = common::thinking(body, body.get("output_config").get("effort"))?;
    let field = body.get("thinking");
    thinking.enabled = match field.kind()? {
        // As with the vendor, a client that does not ask gets no thinking block.
        "" => thinking.enabled.or(thinking.effort.is_none().then_some(false)),
        "disabled" => Some(false),
        "enabled" | "adaptive" => Some(true),
        _ => return Err(field.unknown_kind()),
    };
    let budget = field.get("budget_tokens").integer(1..=*ANY_COUNT.end())?;
    Ok(Thinking { budget: budget.or(thinking.budget), ..thinking })
}

fn tools(body: &Field<'_>) -> Result<Tools> {
    let mut tools = Tools::default();
    for field in common::tool_list(&body.get("tools"))? {
        // The vendor's own tools come without a schema, so the model could not call them.
        if matches!(field.kind()?, "" | "custom") {
            tools.offered.push(tool(&field)?);
        }
    }
    let choice = body.get("tool_choice");
    tools.single = choice.get("disable_parallel_tool_use").is_true()?;
    match choice.kind()? {
        "" | "auto" => {}
        "none" => tools.allowed = Some(Vec::new()),
        "any" => tools.required = true,
        "tool" => {
            tools.allowed = Some(vec![choice.get("name").required_text()?.into()]);
            (tools.required, tools.single) = (true, true);
        }
        _ => return Err(choice.unknown_kind()),
    }
    Ok(tools)
}

fn tool(field: &Field<'_>) -> Result<Tool> {
    let mut tool = common::tool(field, "input_schema")?;
    let examples = field.get("input_examples");
    if examples.items()?.len() > 0 {
        tool.parameters["examples"] = examples.value.clone();
    }
    Ok(tool)
}

fn messages(body: &Field<'_>) -> Result<Vec<Message>> {
    let mut system = texts(&body.get("system"))?;
    if let Some(first) = system.first_mut().filter(|first| first.starts_with(BILLING_HEADER)) {
        *first = first.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).into();
    }
    let mut messages = Vec::new();
    system
        .iter()
        .filter(|text| !text.is_empty())
        .for_each(|text| say(&mut messages, Role::System, text));

    let listed = body.get("messages");
    if listed.items()?.len() == 0 {
        return Err(listed.fault("must have at least one message"));
    }
    for turn in listed.items()? {
        let (role, content) = (common::role(&turn.get("role"))?, turn.get("content"));
        match content.value {
            Value::String(text) => say(&mut messages, role, text),
            _ => content.items()?.try_for_each(|field| block(&mut messages, role, &field))?,
        }
    }
    common::order_results(&mut messages);
    Ok(messages)
}

/// The turn to which a block belongs: neighbours of one role are one turn.
fn turn(messages: &mut Vec<Message>, role: Role) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != role) {
        messages.push(Message::new(role, ""));
    }
    messages.last_mut().expect("one was just added")
}

fn say(messages: &mut Vec<Message>, role: Role, text: &str) {
    add_block(&mut turn(messages, role).content, text);
}

fn add_block(blocks: &mut Option<String>, text: &str) {
    let blocks = blocks.get_or_insert_default();
    if !blocks.is_empty() && !text.is_empty() {
        *blocks += BETWEEN_BLOCKS;
    }
    *blocks += text;
}

fn block(messages: &mut Vec<Message>, role: Role, field: &Field<'_>) -> Result<()> {
    match field.kind()? {
        "thinking" => {
            let text = field.get("thinking").required_text()?;
            add_block(&mut turn(messages, Role::Assistant).reasoning_content, text);
        }
        "redacted_thinking" => {}
        "tool_use" => {
            let name = field.get("name").required_text()?;
            let call = common::call(&field.get("id"), name, &field.get("input"))?;
            turn(messages, Role::Assistant).tool_calls.push(call);
        }
        "tool_result" => {
            let mark = if field.get("is_error").is_true()? { "[tool_error]\n" } else { "" };
            let content = texts(&field.get("content"))?.join(BETWEEN_BLOCKS);
            messages.push(common::result(&field.get("tool_use_id"), mark.to_owned() + &content)?);
        }
        _ => say(messages, role, &text(field)?),
    }
    Ok(())
}

/// A string, or an array of blocks that hold text.
fn texts(field: &Field<'_>) -> Result<Vec<String>> {
    match field.value {
        Value::String(text) => Ok(vec![text.clone()]),
        _ => field.items()?.map(|block| text(&block)).collect(),
    }
}

fn text(block: &Field<'_>) -> Result<String> {
    let source = block.get("source");
    Ok(match block.kind()? {
        "text" => block.get("text").required_text()?.into(),
        "tool_reference" => block.get("tool_name").required_text()?.into(),
        "search_result" => texts(&block.get("content"))?.join(BETWEEN_BLOCKS),
        "document" if source.kind()? == "text" => source.get("data").required_text()?.into(),
        "document" => return Err(source.fault("only documents of plain text are supported")),
        "image" | "video" => return Err(block.media()),
        _ => return Err(block.unknown_kind()),
    })
}
