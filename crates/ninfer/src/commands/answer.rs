//! `ninfer MODEL --prompt TEXT`: one request.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use clap::{ArgGroup, Args};
use indicatif::HumanBytes;
use ninfer_chat::Conversation;
use tracing::info;

use crate::backends::BackendOptions;
use crate::options::{ContextOptions, ModelOptions, ReplyOptions, SamplingOptions, Unavailable};
use crate::reply::{self, Request};
use crate::{files, load};

const DEFAULT_MAX_NEW: usize = 128;
const MESSAGES_MIB: u64 = 16;

#[derive(Args)]
#[command(group = ArgGroup::new("input").required(true))]
pub(crate) struct Answer {
    #[command(flatten)]
    model: ModelOptions,
    /// One user turn
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A conversation in JSON: an array of messages, or an object with messages and tools
    #[arg(long, value_name = "FILE", group = "input")]
    messages: Option<PathBuf>,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    context: ContextOptions,
    #[command(flatten)]
    backend: BackendOptions,
    #[command(flatten)]
    unavailable: Unavailable,
}

impl Answer {
    pub(crate) fn run(self) -> Result<()> {
        self.unavailable.refuse()?;
        let conversation = self.conversation()?;
        let backend = self.backend.open()?;
        let model = self.model.open()?;
        let (tokenizer, resources) = self.model.tokenizer(&model)?;
        let template = self.reply.template(&resources)?;
        let max_new = self.reply.max_new.or(Some(DEFAULT_MAX_NEW));
        let (prompt, stream) = self.reply.begin(&tokenizer, &template, &conversation, max_new)?;

        let demand = self.context.demand(prompt.tokens.len(), model.max_positions())?;
        let mut loaded = load::engine(&*backend, &model, self.model.quantize, &demand)?;
        let sampling = self.sampling.settle(&model, tokenizer.sampling_defaults(), prompt.thinking);
        let interrupted = &AtomicBool::new(false);
        let request = Request { prompt: &prompt, stream, sampling, max_new, interrupted };
        let id = loaded.engine.open()?;
        let reply = reply::generate(&mut loaded.engine, id, request)?;
        reply.report(&loaded, self.reply.print_token_ids);
        info!("memory: {} reserved, loaded in {:.2} s", HumanBytes(loaded.bytes), loaded.seconds);
        Ok(())
    }

    fn conversation(&self) -> Result<Conversation> {
        let Some(path) = &self.messages else {
            return Ok(Conversation::from_prompt(self.prompt.as_deref().unwrap_or_default()));
        };
        let json = files::read(path, MESSAGES_MIB)?;
        Conversation::from_json(&json).with_context(|| path.display().to_string())
    }
}
