//! `matrix`: the workflow's jobs.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::targets::Target;

#[derive(Args)]
pub(crate) struct Matrix {
    /// The repository's root
    #[arg(long, value_name = "ROOT", default_value = ".")]
    source: PathBuf,
}

impl Matrix {
    pub(crate) fn run(self) -> Result<()> {
        let (mut archives, mut images) = (Vec::new(), Vec::new());
        for Target { name, row_name, platform, .. } in Target::all(&self.source)? {
            archives.push(json!({ "target": name, "package": format!("release-{name}") }));
            // Archives are cross-compiled, and images are built on their own processor.
            let runner = match &*platform {
                "linux-x86_64" => "ubuntu-24.04",
                "linux-aarch64" => "ubuntu-24.04-arm",
                _ => continue,
            };
            images.push(json!({
                "row": row_name,
                "platform": platform,
                "package": format!("image-{row_name}"),
                "runner": runner,
            }));
        }
        println!("{}", json!({ "archives": archives, "images": images }));
        Ok(())
    }
}
