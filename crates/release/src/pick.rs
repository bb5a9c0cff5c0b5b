//! `pick`: which archive is for this machine?

use std::env::consts::{ARCH, OS};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use crate::identity::{Build, parse_capability};
use crate::manifest::{self, Asset, Manifest, Status};

#[derive(Args)]
pub(crate) struct Pick {
    /// The folder with manifest.json, or that file; the archives need not be there
    dir: PathBuf,
    /// Pick for another system, such as windows-x86_64
    #[arg(long, default_value_t = format!("{OS}-{ARCH}"))]
    platform: String,
    /// A compute capability such as 8.6, or `none` [default: what nvidia-smi says]
    #[arg(long, value_name = "CAPABILITY")]
    card: Option<String>,
    /// The NVIDIA driver's version, with --card [default: a current one]
    #[arg(long, value_name = "VERSION", requires = "card", value_parser = driver_release)]
    driver: Option<u32>,
    /// Which of several cards, by its number in nvidia-smi [default: the newest]
    #[arg(long, value_name = "N", conflicts_with = "card")]
    device: Option<usize>,
}

struct Card {
    name: String,
    capability: (u32, u32),
    driver: u32,
}

impl Pick {
    pub(crate) fn run(self) -> Result<()> {
        let path = if self.dir.is_dir() { self.dir.join(manifest::NAME) } else { self.dir.clone() };
        let Manifest { mut assets, .. } = Manifest::read(&path)?;
        assets.retain(|asset| asset.build.platform == self.platform);
        ensure!(!assets.is_empty(), "this release has no archive for {}", self.platform);

        let for_card = self.card()?.map(|card| card.best(&assets)).transpose()?.flatten();
        let asset = for_card.or(assets.iter().find(|asset| asset.build.sm.is_none()));
        let asset = asset.context("this release has no cpu archive for that platform")?;
        if asset.status == Status::Compiled {
            eprintln!("note: no self-test vouches for it; run `ninfer doctor --self-test`");
        }
        println!("{}", asset.name);
        Ok(())
    }

    fn card(&self) -> Result<Option<Card>> {
        match self.card.as_deref() {
            None => self.installed_card(),
            Some("none") => Ok(None),
            Some(text) => Ok(Some(Card {
                name: "card".into(),
                capability: parse_capability(text).context("--card is like 8.6, or `none`")?,
                driver: self.driver.unwrap_or(u32::MAX),
            })),
        }
    }

    /// nvidia-smi comes with the driver on every system, in WSL and in containers.
    fn installed_card(&self) -> Result<Option<Card>> {
        let query = ["--query-gpu=compute_cap,driver_version,name", "--format=csv,noheader"];
        let output = match Command::new("nvidia-smi").args(query).output() {
            Err(error) if error.kind() == ErrorKind::NotFound && self.device.is_none() => {
                eprintln!("note: there is no nvidia-smi, so no NVIDIA card is assumed");
                return Ok(None);
            }
            output => output.context("cannot run nvidia-smi")?,
        };
        let text = String::from_utf8_lossy(&output.stdout);
        let cards = text.trim().lines().map(Card::parse).collect::<Option<Vec<_>>>();
        let Some(cards) = cards.filter(|_| output.status.success()) else {
            let said = format!("{text}{}", String::from_utf8_lossy(&output.stderr));
            bail!("nvidia-smi said {:?}; repair the driver, or give --card", said.trim());
        };
        // nvidia-smi goes by slot, and the engine takes CUDA's first card, which is the fastest.
        let newest = (0..cards.len()).rev().max_by_key(|&index| cards[index].capability);
        let (count, device) = (cards.len(), self.device.or(newest).unwrap_or(0));
        let differ = cards.iter().any(|card| card.capability != cards[0].capability);
        let card = cards.into_iter().nth(device);
        let card =
            card.with_context(|| format!("there is no card {device}; nvidia-smi lists {count}"))?;
        if differ {
            eprintln!("note: this is for the {}; --device picks for another card", card.name);
        }
        Ok(Some(card))
    }
}

impl Card {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(3, ',');
        let capability = parse_capability(fields.next()?)?;
        let driver = driver_release(fields.next()?).ok()?;
        Some(Self { name: fields.next()?.trim().into(), capability, driver })
    }

    /// A cubin runs on later cards of its major version, unless its suffix ties it to one.
    fn runs(&self, build: &Build) -> bool {
        let is_tied = build.sm.as_ref().is_some_and(|sm| sm.ends_with('a'));
        build.capability().is_some_and(|own| {
            own == self.capability
                || !is_tied && own.0 == self.capability.0 && own < self.capability
        })
    }

    /// The nearest SM that the driver can load, from the newest toolkit.
    fn best<'a>(&self, assets: &'a [Asset]) -> Result<Option<&'a Asset>> {
        let (name, (major, minor), driver) = (&self.name, self.capability, self.driver);
        let fitting = || assets.iter().filter(|asset| self.runs(&asset.build));
        let Some(oldest) = fitting().filter_map(|asset| asset.build.oldest_driver).min() else {
            eprintln!(
                "note: no CUDA archive fits the {name} ({major}.{minor}); the cpu one has OpenCL"
            );
            return Ok(None);
        };
        ensure!(
            driver >= oldest,
            "the {name} needs driver {oldest} or newer, not {driver}; update it, or give --card none"
        );
        let loadable = fitting().filter(|asset| asset.build.oldest_driver <= Some(driver));
        Ok(loadable.max_by_key(|asset| (asset.build.capability(), asset.build.oldest_driver)))
    }
}

/// The first number of `580.65.06`.
fn driver_release(version: &str) -> Result<u32, std::num::ParseIntError> {
    version.trim().split('.').next().unwrap_or_default().parse()
}
