//! What the model is asked, when its reply ends, and how that is shown.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ninfer_chat::{
    Conversation, OutputOptions, OutputStream, Prompt, PromptOptions, ReasoningEffort, Resources,
    Template, Tokenizer,
};

use super::MOST_TOKENS;
use super::parse::within;
use crate::files;

const TEMPLATE_MIB: u64 = 16;

#[derive(Args)]
#[command(next_help_heading = "Reply")]
pub(crate) struct ReplyOptions {
    /// The most tokens in a reply [default: whatever the context holds]
    #[arg(long, value_name = "N", value_parser = within(1..=MOST_TOKENS))]
    pub(crate) max_new: Option<usize>,
    /// End the answer at this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// End the reply when reasoning has this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    reasoning_stop: Vec<String>,
    /// End the reply at this token, as well as at the model's own; may be repeated
    #[arg(long, value_name = "N")]
    stop_token_id: Vec<u32>,
    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,
    /// Answer without reasoning first
    #[arg(long)]
    no_thinking: bool,
    /// none, minimal, low, medium, high, xhigh or max [default: the template's choice]
    #[arg(long, value_name = "EFFORT")]
    reasoning_effort: Option<ReasoningEffort>,
    /// Make the model answer after this many tokens of reasoning
    #[arg(long, value_name = "N", value_parser = within(1..=MOST_TOKENS))]
    thinking_budget: Option<usize>,
    /// Show the whole output on stdout, with its control tokens
    #[arg(long)]
    raw_output: bool,
    /// List the generated token ids on stderr
    #[arg(long)]
    pub(crate) print_token_ids: bool,
}

/// The template in `file`, or else the model's own.
pub(crate) fn template(file: Option<&Path>, resources: &Resources) -> Result<Template> {
    let Some(path) = file else { return Ok(Template::of_model(resources)?) };
    let source = files::read(path, TEMPLATE_MIB)?;
    Template::from_source(&source).with_context(|| path.display().to_string())
}

impl ReplyOptions {
    pub(crate) fn template(&self, resources: &Resources) -> Result<Template> {
        template(self.chat_template.as_deref(), resources)
    }

    /// The prompt for the model's next turn, and the stream that will read its reply.
    pub(crate) fn begin<'a>(
        &self,
        tokenizer: &'a Tokenizer,
        template: &Template,
        conversation: &Conversation,
        output_limit: Option<usize>,
    ) -> Result<(Prompt, OutputStream<'a>)> {
        let thinking = self.no_thinking.then_some(false);
        let options = PromptOptions { thinking, reasoning_effort: self.reasoning_effort };
        let prompt = template.render(tokenizer, conversation, &options)?;
        ensure!(
            self.thinking_budget.is_none() || prompt.thinking,
            "--thinking-budget needs thinking, which is off or not in this model's template; drop it"
        );
        let options = OutputOptions {
            stop: self.stop.clone(),
            reasoning_stop: self.reasoning_stop.clone(),
            stop_ids: self.stop_token_id.clone(),
            raw: self.raw_output,
            thinking_budget: self.thinking_budget,
            output_limit,
        };
        let stream = OutputStream::new(tokenizer, prompt.in_reasoning, options)?;
        Ok((prompt, stream))
    }
}
