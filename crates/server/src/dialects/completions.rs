//! OpenAI's Completions: prompts that no template touches.

use ninfer_generation::{FinishReason, ReplyBlock, Update};
use serde_json::{Value, json};

use super::common::{self, MOST_CHOICES};
use super::field::Field;
use super::openai::{self, ALTERNATIVES, Envelope};
use super::reply_json::{Columns, Json};
use super::{Context, Events, Presenter};
use crate::error::{ApiError, Result, Vendor};
use crate::request::{Input, RawPrompt, Request};
use crate::transcript::Transcript;

const OBJECT: &str = "text_completion";
/// Each reply repeats its prompt, so `n` multiplies it.
const MOST_ECHOED_BYTES: usize = 64 << 20;

pub(crate) fn read(value: &Value, context: &Context<'_>) -> Result<(Request, Box<dyn Presenter>)> {
    let body = openai::body(value, context)?;
    let mut request = common::request(&body, &body.get("response_format"))?;
    let per_prompt = request.extra_choices + 1;
    body.get("suffix").lacks("a suffix", |value| value == "")?;
    let logprobs = body.get("logprobs");
    request.logprobs = match logprobs.value {
        Value::Bool(wanted) => wanted.then_some(0),
        _ => logprobs.integer(ALTERNATIVES)?,
    };
    let echo = body.get("echo").is_true()?;
    request.scores_prompt = echo && request.logprobs.is_some();

    let start_token = body.get("add_special_tokens").flag()? != Some(false);
    let prompts = prompts(&body.get("prompt"), MOST_CHOICES / per_prompt, start_token)?;
    let texts = prompts.iter().map(|prompt| match prompt {
        RawPrompt::Text { text, .. } if echo => Some(text.clone()),
        _ => None,
    });
    let presenter = Completion {
        envelope: Envelope::new("cmpl-", &body, &request, context.model)?,
        texts: texts.collect(),
        sent: vec![Sent { owes_echo: echo, ..Sent::default() }; prompts.len() * per_prompt],
        logprobs: request.logprobs.is_some(),
    };
    if presenter.held_bytes() * per_prompt > MOST_ECHOED_BYTES {
        let limit = format!("may repeat at most {MOST_ECHOED_BYTES} bytes in all");
        return Err(body.get("echo").fault(limit));
    }
    request.input = Input::Raw(prompts);
    Ok((request, Box::new(presenter)))
}

fn prompts(field: &Field<'_>, most: usize, start_token: bool) -> Result<Vec<RawPrompt>> {
    let one = |field: Field<'_>| {
        let id = |value: &Value| u32::try_from(value.as_u64()?).ok();
        let prompt = match field.value {
            Value::String(text) => Some(RawPrompt::Text { text: text.clone(), start_token }),
            Value::Array(ids) => ids.iter().map(id).collect::<Option<_>>().map(RawPrompt::Tokens),
            _ => None,
        };
        prompt.ok_or_else(|| field.fault("must be a string or an array of token ids"))
    };
    match field.value.as_array() {
        Some(items) if items.first().is_some_and(|first| !first.is_number()) => {
            if items.len() > most {
                return Err(field.fault(format!("may ask for at most {MOST_CHOICES} replies")));
            }
            field.items()?.map(one).collect()
        }
        _ => Ok(vec![one(field.clone())?]),
    }
}

struct Completion {
    envelope: Envelope,
    /// Each prompt that is to be repeated and came as text.
    texts: Vec<Option<String>>,
    /// For each choice.
    sent: Vec<Sent>,
    logprobs: bool,
}

/// How far a choice has got.
#[derive(Clone, Copy, Default)]
struct Sent {
    /// Its prompt has yet to be repeated.
    owes_echo: bool,
    logprobs: usize,
    /// The characters of their tokens.
    characters: usize,
}

/// A token's share of the text's characters. One that is split belongs to the token that begins it.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| !(0x80..0xc0).contains(*byte)).count()
}

impl Completion {
    /// A choice with `more` text, and all else of the reply that has not been sent.
    fn choice<'a>(&mut self, index: usize, more: &str, reply: &'a Transcript) -> Json<'a> {
        let sent = &mut self.sent[index];
        let mut columns = Columns { reply, tokens: Vec::new(), offsets: Vec::new() };
        let mut text = String::new();
        if std::mem::take(&mut sent.owes_echo) {
            let ids = &reply.prompt.tokens;
            let spelled = Vec::from_iter(ids.iter().flat_map(|&id| reply.spelling(id)).copied());
            let given = self.texts[index / self.envelope.per_prompt].clone();
            text = given.unwrap_or_else(|| String::from_utf8_lossy(&spelled).into());
            sent.characters = text.chars().count();
            // A start token and SentencePiece's first space are no part of the text.
            let added = characters(&spelled).saturating_sub(sent.characters);
            let logprobs = [None].into_iter().chain(reply.prompt_logprobs.iter().map(Some));
            let mut offset = 0usize;
            for (&token, logprobs) in ids.iter().zip(logprobs) {
                columns.tokens.push((token, logprobs));
                columns.offsets.push(offset.saturating_sub(added));
                offset += characters(reply.spelling(token));
            }
        }
        for (token, logprobs) in &reply.logprobs[sent.logprobs..] {
            columns.tokens.push((*token, Some(logprobs)));
            columns.offsets.push(sent.characters);
            sent.characters += characters(reply.spelling(*token));
        }
        sent.logprobs = reply.logprobs.len();

        let end = reply.finish_reason.as_ref().map(FinishReason::name);
        let choice = json!({ "index": index, "text": text + more, "finish_reason": end });
        let logprobs = if self.logprobs { Json::Columns(columns) } else { Value::Null.into() };
        Json::with(choice, "logprobs", logprobs)
    }
}

impl Presenter for Completion {
    fn whole(&mut self, replies: &[Transcript]) -> String {
        let choice = |(index, reply): (_, _)| self.choice(index, &Transcript::text(reply), reply);
        let choices = replies.iter().enumerate().map(choice).collect();
        self.envelope.whole(OBJECT, choices, replies).text()
    }

    fn held_bytes(&self) -> usize {
        self.texts.iter().flatten().map(String::len).sum()
    }

    fn update(&mut self, choice: usize, update: &Update, reply: &Transcript, events: &mut Events) {
        let text = match update {
            // The prompt's log-probabilities are known only once it has been run.
            Update::Started if self.sent[choice].owes_echo && !self.logprobs => "",
            Update::Block(ReplyBlock::Text(text)) => text,
            Update::Finished(_) => "",
            _ => return,
        };
        let mut chunk = self.envelope.chunk(OBJECT);
        if reply.finish_reason.is_some() {
            chunk["timings"] = common::timings(reply.usage);
        }
        let choices = vec![self.choice(choice, text, reply)];
        events.data(Json::with(chunk, "choices", Json::Array(choices)));
    }

    fn close(&mut self, replies: &[Transcript], events: &mut Events) {
        self.envelope.close(OBJECT, replies, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(error.body(Vendor::OpenAi));
    }
}
