//! What an archive says about itself.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::archive::Members;

/// Where it says so, below its top folder.
pub(crate) const PATH: &str = "share/ninfer/build.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct Build {
    pub(crate) version: String,
    pub(crate) target: String,
    pub(crate) platform: String,
    pub(crate) sm: Option<String>,
    /// The CUDA release that compiled the kernels.
    pub(crate) toolkit: Option<String>,
    pub(crate) oldest_driver: Option<u32>,
    /// The hash of the `ninfer` program.
    pub(crate) program_sha256: String,
    /// The hash of each cubin.
    pub(crate) kernels: BTreeMap<String, String>,
}

impl Build {
    pub(crate) fn within(members: &Members) -> Result<Self> {
        let is_it = |path: &str| path.split_once('/').is_some_and(|(_, rest)| rest == PATH);
        let found = members.iter().find(|(path, _)| is_it(path));
        let (_, member) = found.with_context(|| format!("it has no {PATH}"))?;
        Ok(serde_json::from_slice(&member.bytes)?)
    }

    /// The name of the archive's top folder, with which the names of all its files begin.
    pub(crate) fn stem(&self) -> String {
        format!("ninfer-{}-{}", self.version, self.target)
    }

    /// The compute capability in the name of its SM, as major and minor.
    pub(crate) fn capability(&self) -> Option<(u32, u32)> {
        let number: u32 = self.sm.as_ref()?.trim_end_matches(['a', 'f']).parse().ok()?;
        Some((number / 10, number % 10))
    }
}

/// Reads `8.6`.
pub(crate) fn parse_capability(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.trim().split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}
