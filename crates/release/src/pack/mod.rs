//! `pack`: the one layout of an archive, for Nix and for `./dev`.

mod audit;
mod components;
mod kernels;
mod notices;
mod sbom;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::components::{Component, Library};
use self::kernels::Kernels;
use crate::archive::{Format, Member, Members};
use crate::folder;
use crate::identity::{self, Build};
use crate::targets::Target;

const PROGRAMS: [&str; 4] = ["ninfer", "ninfer-perplexity", "ninfer-release", "ninfer-serve"];

#[derive(Args)]
pub(crate) struct Pack {
    /// A row of the table and one of its platforms, such as sm120a-windows-x86_64
    target: String,
    /// The folder with the built programs
    #[arg(long, value_name = "DIR")]
    programs: PathBuf,
    /// What the `cargo build --target TRIPLE --message-format json` of those programs printed
    #[arg(long, value_name = "FILE")]
    cargo_log: PathBuf,
    /// The folder that `ninfer manual` wrote
    #[arg(long, value_name = "DIR")]
    manual: PathBuf,
    /// The folder with the cubins that the programs embed
    #[arg(long, value_name = "DIR")]
    kernels: Option<PathBuf>,
    /// A linked library that no crate brings; PATH is a file or a folder with its licence
    #[arg(long, value_name = "NAME,VERSION,SPDX,PATH")]
    library: Vec<Library>,
    /// A compiler that made the programs
    #[arg(long, value_name = "NAME,VERSION", value_parser = Component::tool)]
    tool: Vec<Component>,
    /// Refuse an archive of this many bytes or more
    #[arg(long, value_name = "BYTES", default_value_t = 40_000_000)]
    size_limit: usize,
    /// The repository's root
    #[arg(long, value_name = "ROOT", default_value = ".")]
    source: PathBuf,
    /// Where to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

impl Pack {
    pub(crate) fn run(self) -> Result<()> {
        let target = Target::find(&self.source, &self.target)?;
        let (format, exe) =
            if target.is_windows() { (Format::Zip, ".exe") } else { (Format::TarXz, "") };
        let mut members = self.audited_programs(&target, exe)?;
        let kernels = Kernels::embedded(&target, self.kernels.as_deref(), &self.source, &members)?;

        let linked = components::linked(&self.cargo_log, &self.source, &self.library)?;
        let mut tools = self.tool.clone();
        tools.extend(kernels.as_ref().map(|kernels| Component::new("nvcc", &kernels.nvcc)));
        let build = Build {
            version: linked.version.clone(),
            target: target.name.clone(),
            platform: target.platform.clone(),
            sm: target.row.sm.as_ref().map(ToString::to_string),
            toolkit: target.row.cuda.clone(),
            oldest_driver: target.row.oldest_driver(),
            program_sha256: folder::sha256(&members[&format!("bin/ninfer{exe}")].bytes),
            kernels: kernels.map(|kernels| kernels.hashes).unwrap_or_default(),
        };

        let manual = folder::tree(&self.manual)?;
        ensure!(
            manual.contains_key("man/man1/ninfer.1"),
            "{} has no man/man1/ninfer.1; fill it with `ninfer manual`",
            self.manual.display()
        );
        for (name, path) in manual {
            members.insert(format!("share/{name}"), Member::plain(folder::read(&path)?));
        }
        members
            .insert("LICENSE".into(), Member::plain(folder::read(&self.source.join("LICENSE"))?));
        members.insert(identity::PATH.into(), Member::plain(folder::to_json(&build)?));
        members.extend(notices::members(&build, &linked.components));

        let stem = build.stem();
        let members = members.into_iter().map(|(path, member)| (format!("{stem}/{path}"), member));
        let (name, bytes) = (stem.clone() + format.suffix(), format.write(&members.collect())?);
        let (size, limit) = (bytes.len(), self.size_limit);
        ensure!(size < limit, "{name} would be {size} bytes, and must be under {limit}");

        fs::create_dir_all(&self.out)
            .with_context(|| format!("cannot make the folder {}", self.out.display()))?;
        let sbom = sbom::document(&build, &linked.components, &tools);
        folder::write(&self.out.join(format!("{stem}.cdx.json")), &folder::to_json(&sbom)?)?;
        folder::write(&self.out.join(&name), &bytes)?;
        println!("{}", self.out.join(name).display());
        Ok(())
    }

    fn audited_programs(&self, target: &Target, exe: &str) -> Result<Members> {
        let (mut members, mut faults) = (Members::new(), String::new());
        for name in PROGRAMS.map(|program| format!("{program}{exe}")) {
            let bytes = folder::read(&self.programs.join(&name))?;
            let found = audit::faults(&bytes, &target.platform)
                .with_context(|| format!("{name} is not a program for {}", target.platform))?;
            faults.extend(found.iter().map(|fault| format!("\n  {name} {fault}")));
            members.insert(format!("bin/{name}"), Member { bytes, executable: true });
        }
        ensure!(faults.is_empty(), "these programs would not run on every machine:{faults}");
        Ok(members)
    }
}
