//! OpenAI's Chat Completions.

mod reply;

use ninfer_chat::{Message, Role, ToolCall};
use serde_json::{Value, json};

use self::reply::CallForm;
use super::field::Field;
use super::openai::{self, ALTERNATIVES, Envelope};
use super::toolbox::{Source, Toolbox};
use super::turns::{self, Age};
use super::{Context, Presenter, common, content, thinking, tools};
use crate::error::Result;
use crate::request::{Chat, Input, Request};

pub(crate) fn read(value: &Value, context: &Context<'_>) -> Result<(Request, Box<dyn Presenter>)> {
    let body = openai::body(value, context)?;
    body.get("modalities").lacks("audio output", |value| *value == json!(["text"]))?;
    body.get("web_search_options").lacks("web search", |_| false)?;
    body.get("echo").lacks("repeating the prompt", |value| *value == false)?;
    body.get("add_special_tokens").lacks("adding to the template", |value| *value == false)?;
    let chat = chat(&body)?;
    let opens_reply = |value: &Value| *value == true || chat.continued;
    body.get("add_generation_prompt").lacks("a prompt that opens no reply", opens_reply)?;

    let (tools, forms) = toolbox(&body)?.finish();
    let names = |choice: &Field<'_>| {
        let tool = choice.first(&["function", "custom"]).or(choice.clone());
        Ok(vec![tool.get("name").required_text()?.into()])
    };
    let choice = body.first(&["tool_choice", "function_call"]);
    let mut tools = openai::choose(&body, &choice, tools, names)?;
    tools.single |= forms.values().any(|&form| form == CallForm::Legacy);

    let alternatives = body.get("top_logprobs").integer(ALTERNATIVES)?.unwrap_or(0);
    let logprobs = body.get("logprobs").flag()?.unwrap_or(alternatives > 0);
    let request = Request {
        input: Input::Chat(chat),
        tools,
        thinking: thinking::read(&body, body.get("reasoning_effort"))?,
        logprobs: logprobs.then_some(alternatives),
        ..common::request(&body, &body.get("response_format"))?
    };
    let presenter = reply::Chat {
        envelope: Envelope::new("chatcmpl-", &body, &request, context.model)?,
        forms,
        sent: (0..=request.extra_choices).map(|_| Default::default()).collect(),
        logprobs,
        progress: body.get("return_progress").is_true()?,
        timings_per_token: body.get("timings_per_token").is_true()?,
    };
    Ok((request, Box::new(presenter)))
}

fn toolbox(body: &Field<'_>) -> Result<Toolbox<CallForm>> {
    let mut toolbox = Toolbox::new();
    for field in tools::list(&body.get("tools"))? {
        let (tool, form) = match field.kind()? {
            "" | "function" => {
                let function = field.get("function").or(field);
                (tools::function(&function, "parameters")?, CallForm::Function)
            }
            "custom" => (tools::custom(&field.get("custom").or(field))?, CallForm::Custom),
            _ => return Err(field.unknown_kind()),
        };
        toolbox.add(tool, form, Source::Request)?;
    }
    for field in tools::list(&body.get("functions"))? {
        toolbox.add(tools::function(&field, "parameters")?, CallForm::Legacy, Source::Request)?;
    }
    Ok(toolbox)
}

fn chat(body: &Field<'_>) -> Result<Chat> {
    let listed = body.get("messages");
    let continued = body.get("continue_final_message").is_true()?;
    let mut chat = Chat { continued, ..Chat::default() };
    for (field, age) in listed.items()?.zip(Age::of_each(&listed)) {
        let message = message(&field, age)?;
        if age == Age::New {
            chat.new_media += message.media().count();
        }
        chat.messages.push(message);
    }
    if chat.messages.is_empty() {
        return Err(listed.fault("must have at least one message"));
    }
    turns::order_results(&mut chat.messages);
    Ok(chat)
}

fn message(field: &Field<'_>, age: Age) -> Result<Message> {
    let role = turns::role(&field.get("role"))?;
    let mut message = content::read(role, &field.first(&["content", "refusal"]), "", age)?;
    message.name = field.get("name").text()?.map(Into::into);
    if role == Role::Tool {
        return turns::result(&field.get("tool_call_id"), message);
    }
    if role == Role::Assistant {
        let reasoning = field.first(&["reasoning_content", "reasoning"]);
        message.reasoning_content = reasoning.text()?.map(Into::into);
        let legacy = Some(field.get("function_call")).filter(Field::is_given);
        let calls = field.get("tool_calls").items()?.chain(legacy);
        message.tool_calls = calls.map(|field| call(&field)).collect::<Result<_>>()?;
    }
    Ok(message)
}

/// The name may also stand beside the id.
fn call(field: &Field<'_>) -> Result<ToolCall> {
    let id = field.get("id");
    let called = field.first(&["function", "custom"]).or(field.clone());
    let name = called.get("name").required_text()?;
    match field.kind()? {
        "custom" => tools::custom_call(&id, name.into(), &called.get("input")),
        _ => turns::call(&id, name, &called.get("arguments")),
    }
}
