//! Which model, and in which format.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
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
}
