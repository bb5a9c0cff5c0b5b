//! `ninfer pull`: downloads a model, or brings it up to date.

use std::io::Write;

use anyhow::{Context, Result};
use clap::Args;
use ninfer_fetch::{Hub, ModelId};

use crate::load::download_meter;
use crate::terminal;

#[derive(Args)]
pub(crate) struct PullCommand {
    /// hf:OWNER/NAME[/FILE][@REVISION]
    model: String,
}

impl PullCommand {
    pub(crate) fn run(self) -> Result<()> {
        let id = ModelId::parse(&self.model)?.with_context(|| {
            format!("{:?} is not a download; write hf:OWNER/NAME or hf:OWNER/NAME/FILE", self.model)
        })?;
        let path = Hub::from_env()?.pull(&id, &mut download_meter())?;
        Ok(writeln!(terminal::stdout(), "{}", path.display())?)
    }
}
