//! manifest.json, and `manifest`, which writes it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};

use crate::archive::Format;
use crate::identity::Build;
use crate::qualify::{self, Evidence};
use crate::sums::{self, Sums};
use crate::{folder, signature};

pub(crate) const NAME: &str = "manifest.json";
const REPORT_SUFFIX: &str = ".self-test.json";

/// Rises when a reader of the last format would misread this one. New members do not raise it.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: u32,
    pub(crate) version: String,
    pub(crate) commit: String,
    /// The hash of each lock file.
    locks: BTreeMap<String, String>,
    pub(crate) assets: Vec<Asset>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Asset {
    pub(crate) name: String,
    size: usize,
    pub(crate) sha256: String,
    sbom: String,
    pub(crate) status: Status,
    self_test: Option<Evidence>,
    #[serde(flatten)]
    pub(crate) build: Build,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Compiled,
    Qualified,
}

impl Manifest {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        let Head { format } = folder::read_json(path)?;
        ensure!(
            format == FORMAT,
            "{} has format {format}, and this program reads {FORMAT}; use that release's own",
            path.display()
        );
        let manifest: Self = folder::read_json(path)?;
        for name in manifest.assets.iter().flat_map(Asset::files) {
            ensure!(
                folder::is_plain(name),
                "{NAME} lists {name:?}, which is not a plain file name"
            );
        }
        Ok(manifest)
    }
}

impl Asset {
    pub(crate) fn files(&self) -> impl Iterator<Item = &String> {
        [&self.name, &self.sbom].into_iter().chain(self.self_test.as_ref().map(|it| &it.report))
    }
}

#[derive(Args)]
pub(crate) struct List {
    /// The folder with the archives, their bills of materials, and any other files to publish
    dir: PathBuf,
    /// The commit that they were built from
    #[arg(long, value_name = "REV")]
    commit: String,
    /// Output of `ninfer doctor --self-test --json`, or a folder of such .json files
    #[arg(long, value_name = "PATH")]
    report: Vec<PathBuf>,
    /// The repository's root
    #[arg(long, value_name = "ROOT", default_value = ".")]
    source: PathBuf,
}

impl List {
    pub(crate) fn run(self) -> Result<()> {
        let lock =
            |name: &str| Ok((name.into(), folder::sha256(&folder::read(&self.source.join(name))?)));
        let locks = ["Cargo.lock", "flake.lock"].map(lock).into_iter().collect::<Result<_>>()?;
        let files = self.publishable()?;
        let mut assets = Vec::new();
        for (name, path) in files.iter().filter(|(name, _)| name.starts_with("ninfer-")) {
            if let Some(format) = Format::of(name) {
                let asset =
                    describe(name, path, format).with_context(|| format!("cannot list {name}"))?;
                ensure!(files.contains_key(&asset.sbom), "{name} has no {} beside it", asset.sbom);
                assets.push(asset);
            }
        }
        let first =
            assets.first().with_context(|| format!("{} has no archive", self.dir.display()))?;
        let version = first.build.version.clone();
        for Asset { name, build, .. } in &assets {
            ensure!(build.version == version, "{name} is not of version {version}, as others are");
        }
        let own_source = format!("ninfer-{version}-source.");
        for (owner, prefix) in [("FFmpeg", "ffmpeg"), ("ninfer", own_source.as_str())] {
            if !files.keys().any(|name| name.starts_with(prefix)) {
                eprintln!(
                    "warning: {owner}'s source is not in the folder; the LGPL asks to offer it too"
                );
            }
        }

        self.attach(&mut assets, &files)?;
        let manifest =
            Manifest { format: FORMAT, version, commit: self.commit.clone(), locks, assets };
        folder::write(&self.dir.join(NAME), &folder::to_json(&manifest)?)?;
        let mut sums = Sums::new();
        for (name, path) in self.publishable()? {
            if signature::is_signature(&name) {
                fs::remove_file(&path).with_context(|| format!("cannot remove the old {name}"))?;
                eprintln!("note: {name} signed the old list and is removed; sign again");
            } else if name != sums::NAME {
                sums.insert(name, folder::sha256(&folder::read(&path)?));
            }
        }
        folder::write(&self.dir.join(sums::NAME), sums::to_text(&sums).as_bytes())
    }

    fn publishable(&self) -> Result<BTreeMap<String, PathBuf>> {
        let files = folder::entries(&self.dir)?;
        for (name, path) in &files {
            ensure!(folder::is_plain(name), "rename {name:?}: use only letters, digits and ._+-");
            ensure!(!path.is_symlink(), "{name} is a symbolic link; copy the file itself (cp -L)");
            ensure!(path.is_file(), "{name} is not a regular file, and a release holds only those");
            ensure!(!signature::is_secret_key(&folder::read(path)?), "{name} is a secret key");
        }
        Ok(files)
    }

    /// Qualifies each asset that a report vouches for, and keeps that report beside it.
    fn attach(&self, assets: &mut [Asset], files: &BTreeMap<String, PathBuf>) -> Result<()> {
        // What an earlier listing kept is judged again, since its archive may have been rebuilt.
        let kept = files.iter().filter(|(name, _)| name.ends_with(REPORT_SUFFIX));
        let paths: Vec<_> = kept.clone().map(|it| it.1).chain(&self.report).cloned().collect();
        for (path, report) in &qualify::read_reports(&paths)? {
            let verdicts: Vec<_> = assets.iter().map(|it| report.vouches_for(&it.build)).collect();
            if let Some(Err(why)) =
                verdicts.iter().max_by_key(|it| (it.is_ok(), it.as_ref().err().copied()))
            {
                eprintln!("note: {} qualifies nothing: {why}", path.display());
            }
            for (asset, device) in assets.iter_mut().zip(verdicts) {
                let Ok(device) = device else { continue };
                let name = asset.build.stem() + REPORT_SUFFIX;
                folder::write(&self.dir.join(&name), folder::read_text(path)?.as_bytes())?;
                asset.status = Status::Qualified;
                asset.self_test = Some(Evidence { report: name, device });
            }
        }
        for (name, path) in kept {
            if !assets.iter().flat_map(Asset::files).any(|listed| listed == name) {
                fs::remove_file(path).with_context(|| format!("cannot remove the old {name}"))?;
                eprintln!("note: {name} is no archive's report, and is removed");
            }
        }
        Ok(())
    }
}

fn describe(name: &str, path: &Path, format: Format) -> Result<Asset> {
    let bytes = folder::read(path)?;
    let build = Build::within(&format.read(&bytes)?)?;
    let stem = build.stem();
    ensure!(name == stem.clone() + format.suffix(), "it was packed as {stem:?}");
    Ok(Asset {
        name: name.into(),
        size: bytes.len(),
        sha256: folder::sha256(&bytes),
        sbom: format!("{stem}.cdx.json"),
        status: Status::Compiled,
        self_test: None,
        build,
    })
}
