//! Flags of the original engine whose features this one lacks. Each is refused by name.

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub(crate) struct Unavailable {
    #[arg(long, hide = true)]
    spec: Option<String>,
    #[arg(long, hide = true)]
    draft_tokens: Option<String>,
    #[arg(long, hide = true)]
    lm_head_draft: bool,
    #[arg(long, hide = true)]
    vision: bool,
}

impl Unavailable {
    pub(crate) fn refuse(&self) -> Result<()> {
        let speculation = "speculative decoding";
        let (flag, feature) = match self {
            Self { spec: Some(kind), .. } => {
                (format!("--spec {}", kind.escape_debug()), speculation)
            }
            Self { draft_tokens: Some(_), .. } => ("--draft-tokens".into(), speculation),
            Self { lm_head_draft: true, .. } => ("--lm-head-draft".into(), speculation),
            Self { vision: true, .. } => ("--vision".into(), "image or video input"),
            _ => return Ok(()),
        };
        bail!("{flag} is not supported: this version has no {feature}; drop the flag")
    }
}
