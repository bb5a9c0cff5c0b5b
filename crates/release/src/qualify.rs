//! Whether a self-test's report shows that an archive's own code ran, and passed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::folder;
use crate::identity::{Build, parse_capability};

/// Why the manifest calls an asset qualified.
#[derive(Serialize, Deserialize)]
pub(crate) struct Evidence {
    /// The report's file in the release.
    pub(crate) report: String,
    /// What the test ran on.
    pub(crate) device: String,
}

/// The part of `ninfer doctor --self-test --json` that matters here.
#[derive(Deserialize)]
pub(crate) struct Report {
    build: Identity,
    backend: Backend,
    self_test: Outcome,
}

#[derive(Deserialize)]
struct Identity {
    platform: String,
    program_sha256: Option<String>,
    sm: Option<String>,
    kernels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Backend {
    description: String,
    /// That of the card, if the back end is CUDA.
    capability: Option<String>,
}

#[derive(Deserialize)]
struct Outcome {
    passed: usize,
    failures: Vec<String>,
    /// Kernels for which others stood in.
    #[serde(default)]
    untested: Vec<String>,
}

/// Why a report does not qualify an asset. A later one is a nearer miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Miss {
    OtherTarget,
    OtherCode,
    OtherDevice,
    Failed,
    Partial,
}

impl std::fmt::Display for Miss {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::OtherTarget => "no archive is for its platform and SM",
            Self::OtherCode => "it tested other kernels",
            Self::OtherDevice => "it did not run on the device that the kernels are for",
            Self::Failed => "it did not pass",
            Self::Partial => "it passed without some of the kernels",
        })
    }
}

impl Report {
    /// The device on which `build` passed.
    pub(crate) fn vouches_for(&self, build: &Build) -> Result<String, Miss> {
        let (tested, backend) = (&self.build, &self.backend);
        let (same_code, right_device) = match build.capability() {
            Some(own) => (
                tested.kernels == build.kernels,
                backend.capability.as_deref().and_then(parse_capability) == Some(own),
            ),
            // The processor's kernels are the program's own code.
            None => (
                tested.program_sha256.as_ref() == Some(&build.program_sha256),
                backend.description.starts_with("cpu"),
            ),
        };
        let conditions = [
            (tested.platform == build.platform && tested.sm == build.sm, Miss::OtherTarget),
            (same_code, Miss::OtherCode),
            (right_device, Miss::OtherDevice),
            (self.self_test.passed > 0 && self.self_test.failures.is_empty(), Miss::Failed),
            (self.self_test.untested.is_empty(), Miss::Partial),
        ];
        let missed = conditions.into_iter().find(|(holds, _)| !holds);
        missed.map_or_else(|| Ok(backend.description.clone()), |(_, miss)| Err(miss))
    }
}

pub(crate) fn read_reports(paths: &[PathBuf]) -> Result<Vec<(PathBuf, Report)>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            let entries = folder::entries(path)?.into_iter();
            files.extend(entries.filter(|(name, _)| name.ends_with(".json")).map(|(_, file)| file));
        } else {
            files.push(path.clone());
        }
    }
    let read = |file: PathBuf| {
        let report = folder::read_json(&file);
        Ok((
            file,
            report.context("a report must be what `ninfer doctor --self-test --json` prints")?,
        ))
    };
    files.into_iter().map(read).collect()
}
