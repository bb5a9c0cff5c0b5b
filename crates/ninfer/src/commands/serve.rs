//! `ninfer serve`, which is refused by name.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub(crate) struct Serve {
    #[arg(hide = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Serve {
    pub(crate) fn run(self) -> Result<()> {
        bail!("ninfer-serve is not supported: this version has no server; try `ninfer chat`")
    }
}
