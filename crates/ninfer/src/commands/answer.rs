//! `ninfer MODEL --prompt TEXT`: one request.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use clap::{ArgGroup, Args};
use indicatif::HumanBytes;
use ninfer_chat::{Conversation, Media, MediaKind, Message, Role};
use tracing::info;

use crate::backends::BackendOptions;
use crate::options::{
    ContextOptions, DraftOptions, ModelOptions, ReplyOptions, SamplingOptions, TowerOptions,
};
use crate::pictures::{self, Pictures};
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
    /// A path, URL or data URI to show before the prompt; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "messages")]
    image: Vec<String>,
    /// The same for a video; videos follow the images
    #[arg(long, value_name = "FILE", conflicts_with = "messages")]
    video: Vec<String>,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    context: ContextOptions,
    #[command(flatten)]
    draft: DraftOptions,
    #[command(flatten)]
    tower: TowerOptions,
    #[command(flatten)]
    backend: BackendOptions,
}

impl Answer {
    pub(crate) fn run(self) -> Result<()> {
        let drafting = self.draft.drafting()?;
        let conversation = self.conversation()?;
        let backend = self.backend.open()?;
        let model = self.model.open()?;
        let (tokenizer, resources) = self.model.tokenizer(&model)?;
        let template = self.reply.template(&resources)?;
        let most_new = self.reply.max_new.unwrap_or(DEFAULT_MAX_NEW);
        let max_new = Some(most_new);

        let media: Vec<_> = conversation.media().cloned().collect();
        let tower = if media.is_empty() { None } else { self.tower.needed(&model)? };
        let pictures = Pictures::new(tower.as_ref().map(|tower| tower.processor.clone()));
        let files = pictures.read(&media)?;
        let (mut prompt, stream) =
            self.reply.begin(&tokenizer, &template, &conversation, max_new)?;
        let pending = pictures.lay_out(&conversation, &files, &tokenizer, &mut prompt)?;

        let usable = prompt.tokens.len().saturating_add(most_new.max(1));
        let demand = self.context.demand(prompt.tokens.len(), usable.min(model.max_positions()))?;
        let sight = tower.as_ref().map(|tower| tower.sight(pending.sheet_patches()));
        let input = &pictures::decode(pending, &conversation)?;
        drop(files);
        let parts =
            load::Parts { drafting, sight, ..load::Parts::text(&model, self.model.quantize) };
        let mut loaded = load::engine(&*backend, &parts, &demand)?;
        let sampling = self.sampling.settle(&model, tokenizer.sampling_defaults(), prompt.thinking);
        let interrupted = &AtomicBool::new(false);
        let request = Request { prompt: &prompt, input, stream, sampling, max_new, interrupted };
        let id = loaded.engine.open()?;
        let reply = reply::generate(&mut loaded.engine, id, request)?;
        reply.report(&loaded, self.reply.print_token_ids);
        info!("memory: {} reserved, loaded in {:.2} s", HumanBytes(loaded.bytes), loaded.seconds);
        Ok(())
    }

    fn conversation(&self) -> Result<Conversation> {
        let Some(path) = &self.messages else {
            let mut turn = Message::new(Role::User, "");
            for (kind, sources) in
                [(MediaKind::Image, &self.image), (MediaKind::Video, &self.video)]
            {
                sources.iter().for_each(|source| {
                    turn.push_media(Media { kind, source: source.as_str().into() })
                });
            }
            turn.push_text(self.prompt.as_deref().unwrap_or_default());
            return Ok(Conversation { messages: vec![turn], tools: Vec::new() });
        };
        let json = files::read(path, MESSAGES_MIB)?;
        Conversation::from_json(&json).with_context(|| path.display().to_string())
    }
}
