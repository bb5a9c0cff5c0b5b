//! `ninfer manual`: man pages and shell completions, from the definition of the command line.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::outputs::StagedFiles;

/// Where each shell looks, below a `share` folder.
const COMPLETIONS: [(Shell, &str); 4] = [
    (Shell::Bash, "bash-completion/completions/ninfer"),
    (Shell::Fish, "fish/vendor_completions.d/ninfer.fish"),
    (Shell::PowerShell, "powershell/ninfer.ps1"),
    (Shell::Zsh, "zsh/site-functions/_ninfer"),
];

/// Each launcher, and the subcommand that it runs.
const LAUNCHERS: [(&str, &str); 2] =
    [("ninfer-perplexity", "perplexity"), ("ninfer-serve", "serve")];

#[derive(Args)]
pub(crate) struct ManualCommand {
    /// A `share` folder, such as ~/.local/share
    dir: PathBuf,
}

impl ManualCommand {
    pub(crate) fn run(self, definition: Command) -> Result<()> {
        // Without the package's name, one build's manual serves those for other cards and systems.
        let mut ninfer =
            definition.version(env!("CARGO_PKG_VERSION")).disable_help_subcommand(true);
        ninfer.build();
        let mut outputs = StagedFiles::begin()?;
        for command in ninfer.get_subcommands().chain([&ninfer]) {
            let source = concat!("ninfer ", env!("CARGO_PKG_VERSION"));
            let page = Man::new(command.clone()).source(source);
            let mut text = Vec::new();
            page.render(&mut text)?;
            outputs.write(&self.dir.join(format!("man/man1/{}", page.get_filename())), &text)?;
        }
        for (shell, path) in COMPLETIONS {
            outputs.write(&self.dir.join(path), &completions(shell, "ninfer", ninfer.clone()))?;
            for (launcher, subcommand) in LAUNCHERS {
                let command = ninfer.find_subcommand(subcommand).context("a launcher is stale")?;
                let script = completions(shell, launcher, command.clone().name(launcher));
                outputs.write(&self.dir.join(path.replace("ninfer", launcher)), &script)?;
            }
        }
        outputs.commit()
    }
}

fn completions(shell: Shell, name: &str, mut command: Command) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, name, &mut script);
    script
}
