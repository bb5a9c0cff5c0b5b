//! `ninfer MODEL --prompt TEXT`: one request.

use std::sync::atomic::AtomicBool;

use anyhow::Result;
use clap::Args;
use indicatif::HumanBytes;
use ninfer_engine::Sampling;
use ninfer_models::Model;
use ninfer_program::Backend;
use tracing::{info, warn};

use crate::backends::BackendOptions;
use crate::load;
use crate::options::{
    ContextOptions, DraftOptions, InputOptions, ModelOptions, ReplyOptions, SamplingOptions,
    TowerOptions,
};
use crate::pictures::{self, Pictures};
use crate::reply::{self, Request};

/// The cache for a reply of unknown length, where unused cache is lost to the machine's other programs.
const PINNED_REPLY_BYTES: u64 = 1 << 30;

#[derive(Args)]
pub(crate) struct Answer {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    input: InputOptions,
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
    pub(crate) fn run(mut self) -> Result<()> {
        let drafting = self.draft.drafting()?;
        let mut conversation = self.input.conversation(&mut self.reply, &mut self.sampling)?;
        let backend = self.backend.open()?;
        let model = self.model.open()?;
        let (tokenizer, resources) = self.model.tokenizer(&model)?;
        let template = self.reply.template(&resources)?;
        let max_new = self.reply.max_new;

        let has_media = conversation.media().next().is_some();
        let tower = if has_media { self.tower.needed(&model)? } else { None };
        if tower.is_none() && ninfer_server::hide_earlier_media(&mut conversation) > 0 {
            warn!("no vision tower is loaded, so notes stand for earlier turns' images and video");
        }
        let media: Vec<_> = conversation.media().cloned().collect();
        let pictures = Pictures::new(tower.as_ref().map(|tower| tower.processor.clone()));
        let files = pictures.read(&media)?;
        let (mut prompt, stream) =
            self.reply.begin(&tokenizer, &template, &conversation, max_new)?;
        let pending = pictures.lay_out(&conversation, &files, &tokenizer, &mut prompt)?;

        let usable = prompt.tokens.len().saturating_add(self.reply_room(&*backend, &model)?);
        let demand = self.context.demand(prompt.tokens.len(), usable.min(model.max_positions()))?;
        let sight = tower.as_ref().map(|tower| tower.sight(pending.sheet_patches()));
        let input = &pictures::decode(pending, &conversation)?;
        drop(files);
        let parts =
            load::Parts { drafting, sight, ..load::Parts::text(&model, self.model.quantize) };
        let mut loaded = load::engine(&*backend, &parts, &demand)?;
        self.sampling.log(&model, &tokenizer, Some(prompt.thinking));
        let sampling = self.sampling.settle(&model, tokenizer.sampling_defaults(), prompt.thinking);
        let sampling = Sampling { seed: self.sampling.choose_seed(), ..sampling };
        let interrupted = &AtomicBool::new(false);
        let request = Request { prompt: &prompt, input, stream, sampling, max_new, interrupted };
        let id = loaded.engine.open()?;
        let reply = reply::generate(&mut loaded.engine, id, request)?;
        reply.report(&loaded, self.reply.print_token_ids);
        info!("memory: {} reserved, loaded in {:.2} s", HumanBytes(loaded.bytes), loaded.seconds);
        Ok(())
    }

    /// The most tokens that the reply has a use for. The processor's cache takes memory only as it
    /// fills, and a card's is not the machine's, so only a GPU in host memory needs a bound.
    fn reply_room(&self, backend: &dyn Backend, model: &Model) -> Result<usize> {
        match self.reply.max_new {
            Some(max_new) => Ok(max_new),
            None if backend.pins_host_memory() => {
                let program = model.program(self.model.quantize, None)?;
                let token_bytes = program.kv_token_bytes(self.context.cache.kv_dtype);
                Ok((PINNED_REPLY_BYTES / token_bytes.max(1)) as usize)
            }
            None => Ok(usize::MAX),
        }
    }
}
