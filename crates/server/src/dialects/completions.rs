//! OpenAI's Completions: prompts that no template touches.

use serde_json::{Map, Value, json};

use super::field::Field;
use super::openai::{self, ALTERNATIVES, Envelope};
use super::{Context, Events, Presenter, common};
use crate::error::{ApiError, Result, Vendor};
use crate::generation::{Block, End, TokenOdds, Transcript, Update};
use crate::prepare::MOST_CHOICES;
use crate::request::{Input, RawPrompt, Request};

const OBJECT: &str = "text_completion";

pub(crate) fn read(value: &Value, context: &Context<'_>) -> Result<(Request, Box<dyn Presenter>)> {
    let body = openai::body(value, context)?;
    let mut request = openai::request(&body)?;
    let per_prompt = request.extra_choices + 1;
    body.get("suffix").lacks("a suffix", |value| value == "")?;
    body.get("best_of")
        .lacks("choosing among replies", |value| *value == 1 || *value == per_prompt)?;
    request.log_probs = body.get("logprobs").integer(ALTERNATIVES)?;

    let prompts = prompts(&body.get("prompt"), MOST_CHOICES / per_prompt)?;
    let echo = body.get("echo");
    let echoes = prompts.iter().map(|prompt| match (echo.is_true()?, prompt, request.log_probs) {
        (false, ..) => Ok(String::new()),
        (true, RawPrompt::Text(text), None) => Ok(text.clone()),
        _ => Err(echo.fault("is not supported with token ids or logprobs")),
    });
    let presenter = Completion {
        envelope: Envelope::new("cmpl-", &body, &request, context.model)?,
        echoes: echoes.collect::<Result<_>>()?,
        sent: request.log_probs.map(|_| vec![(0, 0); prompts.len() * per_prompt]),
    };
    request.input = Input::Raw(prompts);
    Ok((request, Box::new(presenter)))
}

fn prompts(field: &Field<'_>, most: usize) -> Result<Vec<RawPrompt>> {
    let one = |field: Field<'_>| {
        let id = |value: &Value| u32::try_from(value.as_u64()?).ok();
        let prompt = match field.value {
            Value::String(text) => Some(RawPrompt::Text(text.clone())),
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
    /// What goes before each prompt's replies.
    echoes: Vec<String>,
    /// If log-probabilities are wanted, how many each choice has sent, and their characters.
    sent: Option<Vec<(usize, usize)>>,
}

impl Completion {
    fn echo(&self, choice: usize) -> &str {
        &self.echoes[choice / self.envelope.per_prompt]
    }

    fn choice(&mut self, index: usize, text: &str, reply: &Transcript) -> Value {
        let unsent = self.sent.as_mut().map(|sent| {
            let (count, characters) = &mut sent[index];
            let entries = &reply.log_probs[std::mem::replace(count, reply.log_probs.len())..];
            let spell = |odds: &TokenOdds| String::from_utf8_lossy(&odds.bytes).into_owned();
            let tokens: Vec<_> = entries.iter().map(|entry| spell(&entry.drawn)).collect();
            let offsets = tokens.iter().map(|token| {
                std::mem::replace(characters, *characters + token.chars().count())
            });
            let top = entries.iter().map(|entry| {
                let all = entry.top.iter().chain([&entry.drawn]);
                all.map(|odds| (spell(odds), odds.log_prob.into())).collect::<Map<_, _>>()
            });
            json!({
                "text_offset": offsets.collect::<Value>(),
                "token_logprobs": entries.iter().map(|entry| entry.drawn.log_prob).collect::<Value>(),
                "top_logprobs": top.collect::<Value>(),
                "tokens": tokens,
            })
        });
        let end = reply.end.as_ref().map(End::name);
        json!({ "index": index, "text": text, "logprobs": unsent, "finish_reason": end })
    }
}

impl Presenter for Completion {
    fn whole(&mut self, replies: &[Transcript]) -> Value {
        let choices = replies.iter().enumerate().map(|(index, reply)| {
            let text = self.echo(index).to_owned() + &reply.text();
            self.choice(index, &text, reply)
        });
        let choices = choices.collect();
        self.envelope.whole(OBJECT, choices, replies)
    }

    fn update(&mut self, choice: usize, update: &Update, reply: &Transcript, events: &mut Events) {
        let text = match update {
            Update::Started if !self.echo(choice).is_empty() => self.echo(choice).into(),
            Update::Block(Block::Text(text)) => text.clone(),
            Update::Ended(_) => String::new(),
            _ => return,
        };
        let choices = vec![self.choice(choice, &text, reply)];
        let mut chunk = self.envelope.chunk(OBJECT, choices);
        if reply.end.is_some() {
            chunk["timings"] = common::timings(reply.tally);
        }
        events.data(&chunk);
    }

    fn close(&mut self, replies: &[Transcript], events: &mut Events) {
        self.envelope.close(OBJECT, replies, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(&error.body(Vendor::OpenAi));
    }
}
