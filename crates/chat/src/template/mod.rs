//! Chat templates.

mod context;
mod jinja;
mod json;
mod python;
mod request;
mod reshape;

use serde_json::{Map, Value};

use crate::resources::{TOKENIZER_CONFIG, object};
use crate::tokenizer::shield::unmarked;
use crate::{
    Conversation, Error, PromptOptions, RenderedChat, Resources, THINK_CLOSE, THINK_OPEN, Tokenizer,
};
use jinja::Jinja;
pub use request::RequestOptions;

/// A compiled chat template. It renders what transformers' `apply_chat_template` does.
#[derive(Debug)]
pub struct Template {
    default: Jinja,
    /// Takes over when there are tools.
    tool_use: Option<Jinja>,
}

impl Template {
    /// The model's own template, or [`Error::NoTemplate`].
    pub fn of_model(resources: &Resources) -> Result<Self, Error> {
        if let Some(default) = resources.get("chat_template.jinja") {
            let tool_use = resources.get("additional_chat_templates/tool_use.jinja");
            return Self::compile(default, tool_use.map(Vec::as_slice));
        }
        for file in [TOKENIZER_CONFIG, "chat_template.json"] {
            let saved = &object(resources, file)?["chat_template"];
            if let Some(default) = saved.as_str().or(named(saved, "default")) {
                let tool_use = named(saved, "tool_use");
                return Self::compile(default.as_bytes(), tool_use.map(str::as_bytes));
            }
        }
        Err(Error::NoTemplate)
    }

    /// A template from its Jinja source, of at most 16 MiB.
    pub fn from_source(source: &[u8]) -> Result<Self, Error> {
        Self::compile(source, None)
    }

    fn compile(default: &[u8], tool_use: Option<&[u8]>) -> Result<Self, Error> {
        Ok(Self { default: Jinja::new(default)?, tool_use: tool_use.map(Jinja::new).transpose()? })
    }

    /// The prompt for the model's next turn. Only the template's own text yields control tokens.
    pub fn render(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        options: &PromptOptions,
    ) -> Result<RenderedChat, Error> {
        self.draft(tokenizer, conversation, options, &Map::new())?.encode(tokenizer, 0)
    }

    fn draft(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        options: &PromptOptions,
        variables: &Map<String, Value>,
    ) -> Result<Draft, Error> {
        let tool_use = self.tool_use.as_ref().filter(|_| !conversation.tools.is_empty());
        let jinja = tool_use.unwrap_or(&self.default);
        let (thinking, effort) = options.settled()?;
        let mut context = context::build(tokenizer, conversation, jinja);
        if let Some(thinking) = thinking {
            context["enable_thinking"] = thinking.into();
        }
        if let Some(effort) = effort {
            context["reasoning_effort"] = effort.into();
        }
        context::add_variables(&mut context, tokenizer, variables);

        context["add_generation_prompt"] = true.into();
        let mut text = match jinja.render(&context) {
            // A turn of tool calls may have no content, which many templates take for granted.
            Err(Error::Template(_)) if context::fill_content(&mut context) => {
                jinja.render(&context)
            }
            rendered => rendered,
        }?;
        context["add_generation_prompt"] = false.into();
        let history = jinja.render(&context).unwrap_or_default();
        let history_bytes = shared_bytes(&text, &history);

        // A tokenizer that has no token for the tag leaves it unmarked in users' text.
        let ends_in = |text: &str, tag: &str| {
            let user_wrote = conversation.messages.last().and_then(|last| last.content.as_deref());
            text.trim_end().ends_with(tag)
                && (history_bytes < text.len()
                    || !user_wrote.is_some_and(|content| content.trim_end().ends_with(tag)))
        };
        if thinking == Some(false) && ends_in(&text, THINK_OPEN) {
            // The template has no switch, but an empty block has the same effect.
            text.extend(["\n", THINK_CLOSE, "\n\n"]);
        }
        let in_reasoning = ends_in(&text, THINK_OPEN);
        let left_to_model = thinking != Some(false)
            && jinja.mentions("enable_thinking")
            && !ends_in(&text, THINK_CLOSE);
        Ok(Draft { text, history_bytes, thinking: in_reasoning || left_to_model, in_reasoning })
    }
}

/// A template's output, with users' text still shielded.
struct Draft {
    text: String,
    history_bytes: usize,
    thinking: bool,
    in_reasoning: bool,
}

impl Draft {
    fn encode(self, tokenizer: &Tokenizer, preamble_bytes: usize) -> Result<RenderedChat, Error> {
        let Self { mut text, history_bytes, thinking, in_reasoning } = self;
        let (tokens, ends) = tokenizer.encode_shielded(&text)?;
        if tokens.is_empty() {
            return Err(Error::Template("it gives an empty prompt".into()));
        }
        let within = |bytes| ends.iter().take_while(|&&end| end <= bytes).count();
        text.retain(unmarked());
        Ok(RenderedChat {
            text,
            tokens,
            history_tokens: within(history_bytes),
            preamble_tokens: within(preamble_bytes),
            thinking,
            in_reasoning,
        })
    }
}

fn shared_bytes(a: &str, b: &str) -> usize {
    a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count()
}

/// One of a list of `{name, template}`, or of a map from names to templates.
fn named<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    match templates.as_array() {
        Some(list) => list.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        None => templates[name].as_str(),
    }
}
