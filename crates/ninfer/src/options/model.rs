//! Which model, and in which format.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use ninfer_chat::{Resources, Tokenizer};
use ninfer_models::Model;
use ninfer_weights::Format;

use super::parse::named;
use crate::load;

#[derive(Args)]
pub(crate) struct ModelOptions {
    /// A .ninfer or GGUF file, a Hugging Face folder, hf:OWNER/NAME[/FILE], or synthetic:NAME
    pub(crate) model: PathBuf,
    /// Quantise the weights as they are read
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    #[arg(value_parser = named(Format::TARGETS, Format::name))]
    pub(crate) quantize: Option<Format>,
}

impl ModelOptions {
    /// Reads the model's headers, after downloading it if need be.
    pub(crate) fn open(&self) -> Result<Model> {
        Ok(Model::open(&load::locate(&self.model)?)?)
    }

    /// The model's tokenizer, and the files that it was read from.
    pub(crate) fn tokenizer(&self, model: &Model) -> Result<(Tokenizer, Resources)> {
        let resources = model.resources()?;
        let tokenizer = Tokenizer::new(&resources).with_context(|| {
            let name = self.model.display().to_string();
            // Another program may have fetched only the files that it needed.
            let remedy = name.starts_with("hf:").then_some(" (`ninfer pull` completes a download)");
            name + remedy.unwrap_or_default()
        })?;
        Ok((tokenizer, resources))
    }
}
