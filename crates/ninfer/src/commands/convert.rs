//! `ninfer convert`: writes any model as a `.ninfer` file.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::HumanBytes;
use tracing::info;

use crate::meter::Meter;
use crate::options::ModelOptions;

#[derive(Args)]
pub(crate) struct Convert {
    #[command(flatten)]
    model: ModelOptions,
    /// The .ninfer file to write or replace. It appears under this name only once it is whole
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

impl Convert {
    pub(crate) fn run(self) -> Result<()> {
        self.protect_other_files()?;
        let (model, started) = (self.model.open()?, Instant::now());
        // A container cannot be given a tokenizer afterwards.
        self.model.tokenizer(&model)?;
        let name = self.output.display();
        info!("converting {} ({})", model.name().escape_debug(), model.architecture());
        let meter = Meter::bytes(format!("writing {name}"), 0);
        model.convert(&self.output, self.model.quantize, &|done, total| meter.set(done, total))?;
        drop(meter);
        let size = HumanBytes(self.output.metadata()?.len());
        info!("wrote {name} ({size}) in {:.1} s", started.elapsed().as_secs_f64());
        Ok(())
    }

    /// Only a `.ninfer` file may be replaced, and never the source.
    fn protect_other_files(&self) -> Result<()> {
        let name = self.output.display();
        ensure!(
            !self.output.extension().is_some_and(|it| it == "gguf" || it == "safetensors"),
            "only .ninfer files are written, and {name} is named as another kind"
        );
        let Ok(existing) = self.output.canonicalize() else { return Ok(()) };
        ensure!(
            self.model.model.canonicalize().ok().as_ref() != Some(&existing),
            "{name} is the model that is being converted; choose another name"
        );
        ensure!(
            existing.is_file() && self.output.extension().is_some_and(|it| it == "ninfer"),
            "{name} exists, and is not a .ninfer file; choose another name"
        );
        Ok(())
    }
}
