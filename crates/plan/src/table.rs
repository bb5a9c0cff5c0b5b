//! The table of targets, nix/targets.toml.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Deserialize;

use crate::Error;

/// An NVIDIA architecture, such as `86` or `90a`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Sm {
    number: u32,
    suffix: String,
}

impl Sm {
    /// The kernels use BF16 tensor cores and asynchronous copies, which came with Ampere.
    const OLDEST: u32 = 80;

    /// Reads `90a`, `sm90a` or `sm_90a`.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let bare = text.strip_prefix("sm_").or(text.strip_prefix("sm")).unwrap_or(text);
        let (digits, suffix) = bare.split_at(bare.trim_end_matches(['a', 'f']).len());
        match digits.parse() {
            Ok(number) if number >= Self::OLDEST && suffix.len() <= 1 => {
                Ok(Self { number, suffix: suffix.to_owned() })
            }
            _ => Err(Error::MalformedSm(text.to_owned())),
        }
    }

    /// The name of its package and of its kernels' folder, such as `sm90a`.
    pub fn label(&self) -> String {
        format!("sm{self}")
    }
}

impl TryFrom<String> for Sm {
    type Error = Error;

    /// Files take only the bare spelling, because Nix compares what they say as text.
    fn try_from(text: String) -> Result<Self, Error> {
        Self::parse(&text).ok().filter(|sm| sm.to_string() == text).ok_or(Error::MalformedSm(text))
    }
}

impl fmt::Display for Sm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.number, self.suffix)
    }
}

/// One package.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Row {
    /// Where it runs, as [`Platform::name`](crate::Platform::name) spells it.
    pub platforms: Vec<String>,
    /// The architecture of its kernels, if it has any.
    pub sm: Option<Sm>,
    /// The CUDA release that compiles them.
    pub cuda: Option<String>,
}

impl Row {
    /// The oldest release of NVIDIA's driver that its kernels run on, such as 580.
    pub fn oldest_driver(&self) -> Option<u32> {
        // A cubin loads on any driver of its toolkit's major version, and the engine calls a
        // function of CUDA 12.4.
        self.cuda.as_ref().map(|cuda| if cuda.starts_with("12.") { 550 } else { 580 })
    }
}

/// Every package, by name.
#[derive(Debug, Clone)]
pub struct Table(BTreeMap<String, Row>);

impl Table {
    /// Reads the text of nix/targets.toml.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let rows: BTreeMap<String, Row> =
            toml::from_str(text).map_err(|error| Error::Table(error.to_string()))?;
        match rows.iter().find(|(_, row)| row.sm.is_some() != row.cuda.is_some()) {
            Some((name, _)) => {
                Err(Error::Table(format!("row {name} must have both `sm` and `cuda`, or neither")))
            }
            None => Ok(Self(rows)),
        }
    }

    /// The rows with their names.
    pub fn rows(&self) -> impl Iterator<Item = (&str, &Row)> {
        self.0.iter().map(|(name, row)| (name.as_str(), row))
    }

    /// Every architecture that has a row, oldest first.
    pub fn sms(&self) -> BTreeSet<&Sm> {
        self.0.values().filter_map(|row| row.sm.as_ref()).collect()
    }

    /// The architecture that a user named, if it has a row.
    pub fn sm(&self, text: &str) -> Result<Sm, Error> {
        let known = Sm::parse(text).ok().filter(|sm| self.sms().contains(sm));
        known.ok_or_else(|| Error::UnknownSm { sm: text.to_owned(), known: self.sm_list() })
    }

    pub(crate) fn sm_list(&self) -> String {
        self.sms().iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }
}
