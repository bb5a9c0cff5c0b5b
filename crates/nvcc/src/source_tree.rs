//! The files of the source tree that describe a build.

use std::path::PathBuf;

use ninfer_plan::{KernelManifest, TargetTable};

use crate::error::Error;
use crate::files::read;

/// A checkout of ninfer.
#[derive(Debug, Clone)]
pub struct SourceTree {
    root: PathBuf,
}

impl SourceTree {
    /// The checkout whose top folder is `root`.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Where the table of targets is.
    pub fn table_path(&self) -> PathBuf {
        self.root.join("nix/targets.toml")
    }

    /// The folder of the manifest and of every file that it lists.
    pub fn kernel_dir(&self) -> PathBuf {
        self.root.join("kernels")
    }

    /// Reads the table of targets.
    pub fn table(&self) -> Result<TargetTable, Error> {
        Ok(TargetTable::parse(&read(&self.table_path())?)?)
    }

    /// Reads the kernel manifest.
    pub fn manifest(&self) -> Result<KernelManifest, Error> {
        Ok(KernelManifest::parse(&read(&self.kernel_dir().join("manifest.toml"))?)?)
    }
}
