//! Anthropic's Messages.

mod reply;

use ninfer_chat::{Media, MediaKind, Message, Role, Tool};
use serde_json::Value;

use super::common::{self, ANY_COUNT, Part};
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
    let mut messages = Vec::new();
    for (index, mut part) in parts(&body.get("system"))?.into_iter().enumerate() {
        if let Part::Text(text) = &mut part {
            if index == 0 && text.starts_with(BILLING_HEADER) {
                *text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
            }
            if text.is_empty() {
                continue;
            }
        }
        say(&mut messages, Role::System, part);
    }

    let listed = body.get("messages");
    if listed.items()?.len() == 0 {
        return Err(listed.fault("must have at least one message"));
    }
    for turn in listed.items()? {
        let (role, content) = (common::role(&turn.get("role"))?, turn.get("content"));
        match content.value {
            Value::String(text) => say(&mut messages, role, Part::Text(text)),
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

fn say(messages: &mut Vec<Message>, role: Role, part: Part<'_>) {
    let turn = turn(messages, role);
    match part {
        Part::Text(text) if turn.ends_with_media() => turn.push_text(text),
        Part::Text(text) => add_block(&mut turn.content, text),
        Part::Media(media) => turn.push_media(media),
    }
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
            let mut result = Message::new(Role::Tool, mark);
            let content = parts(&field.get("content"))?;
            result.push_parts(&common::turn_of(Role::Tool, content, BETWEEN_BLOCKS));
            messages.push(common::result(&field.get("tool_use_id"), result)?);
        }
        _ => block_parts(field)?.into_iter().for_each(|part| say(messages, role, part)),
    }
    Ok(())
}

/// A string, or an array of blocks that hold text and media.
fn parts<'a>(field: &Field<'a>) -> Result<Vec<Part<'a>>> {
    if let Value::String(text) = field.value {
        return Ok(vec![Part::Text(text)]);
    }
    let blocks = field.items()?.map(|block| block_parts(&block)).collect::<Result<Vec<_>>>()?;
    Ok(blocks.into_iter().flatten().collect())
}

fn block_parts<'a>(block: &Field<'a>) -> Result<Vec<Part<'a>>> {
    let source = block.get("source");
    Ok(vec![match block.kind()? {
        "text" => Part::Text(block.get("text").required_text()?),
        "tool_reference" => Part::Text(block.get("tool_name").required_text()?),
        "search_result" => return parts(&block.get("content")),
        "document" if source.kind()? == "text" => Part::Text(source.get("data").required_text()?),
        "document" => return Err(source.fault("only documents of plain text are supported")),
        "image" => media(&source, MediaKind::Image)?,
        "video" => media(&source, MediaKind::Video)?,
        _ => return Err(block.unknown_kind()),
    }])
}

fn media(field: &Field<'_>, kind: MediaKind) -> Result<Part<'static>> {
    let source = match field.kind()? {
        "base64" => format!("data:;base64,{}", field.get("data").required_text()?).into(),
        "url" => field.get("url").required_text()?.into(),
        _ => return Err(field.fault("must have the type base64 or url")),
    };
    Ok(Part::Media(Media { kind, source }))
}
