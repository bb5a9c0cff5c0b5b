//! What can go wrong between a model's name and its files.

use std::io;
use std::path::{Path, PathBuf};

/// A failure to find or download a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{0:?} is not a model name; write hf:OWNER/NAME[/FILE][@REVISION]")]
    Name(String),
    #[error("{0}")]
    Setting(String),
    #[error(
        "{model} is not complete in {}, and offline mode is on; unset {variable} to download it",
        cache.display()
    )]
    Offline { model: String, cache: PathBuf, variable: &'static str },
    #[error(
        "{what} is private or gated, or does not exist (HTTP 401); check the name, and set HF_TOKEN to a valid token that may read it"
    )]
    Unauthorized { what: String },
    #[error(
        "access to {what} is denied (HTTP 403); if it is gated, accept its terms on its page, and set HF_TOKEN to a token of that account"
    )]
    Forbidden { what: String },
    #[error("{what} was not found (HTTP 404); check the name and the revision")]
    NotFound { what: String },
    #[error("{model} has no {missing}; {remedy}")]
    Missing { model: String, missing: String, remedy: &'static str },
    #[error("{model} holds several models; name one of them:\n  {}", choices.join("\n  "))]
    Several { model: String, choices: Vec<String> },
    #[error(
        "{what} could not be fetched from {endpoint}: {reason}; check the connection and try again, which resumes where this stopped"
    )]
    Network { what: String, endpoint: String, reason: String },
    #[error(
        "the hub's answer for {what} cannot be used: {reason}; check HF_ENDPOINT, or try later"
    )]
    Answer { what: String, reason: String },
    #[error("{what} arrived damaged ({reason}) and was discarded; try again")]
    Damaged { what: String, reason: String },
    #[error(
        "the disk is full at {}; free some space and try again to resume, or set HF_HOME to another disk",
        path.display()
    )]
    DiskFull { path: PathBuf },
    #[error("{}: {cause}; set HF_HOME to a folder that you can write to", path.display())]
    Cache { path: PathBuf, cause: io::Error },
}

impl Error {
    /// For `map_err`, on work in the cache.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::DiskFull { path: path.into() }
            }
            _ => Self::Cache { path: path.into(), cause },
        }
    }
}
