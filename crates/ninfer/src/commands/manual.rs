//! `ninfer manual`: man pages and shell completions, from the definition of the command line.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;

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
pub(crate) struct Manual {
    /// A `share` folder, such as ~/.local/share
    dir: PathBuf,
}

impl Manual {
    pub(crate) fn run(self, definition: Command) -> Result<()> {
        // Without the package's name, one build's manual serves those for other cards and systems.
        let mut ninfer =
            definition.version(env!("CARGO_PKG_VERSION")).disable_help_subcommand(true);
        ninfer.build();
        for command in ninfer.get_subcommands().chain([&ninfer]) {
            let source = concat!("ninfer ", env!("CARGO_PKG_VERSION"));
            let (page, mut text) = (Man::new(command.clone()).source(source), Vec::new());
            page.render(&mut text)?;
            self.write(&format!("man/man1/{}", page.get_filename()), &text)?;
        }
        for (shell, path) in COMPLETIONS {
            self.complete(shell, path, "ninfer", ninfer.clone())?;
            for (launcher, subcommand) in LAUNCHERS {
                let command = ninfer.find_subcommand(subcommand).context("a launcher is stale")?;
                self.complete(shell, path, launcher, command.clone().name(launcher))?;
            }
        }
        Ok(())
    }

    fn complete(&self, shell: Shell, path: &str, name: &str, mut command: Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, name, &mut script);
        self.write(&path.replace("ninfer", name), &script)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.dir.join(name);
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| fs::write(&path, bytes))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
