//! The files of the source tree that describe a build.

use std::fs;
use std::path::{Path, PathBuf};

use ninfer_plan::{Manifest, Table};

use crate::error::{Error, at};

/// A checkout of ninfer.
#[derive(Debug, Clone)]
pub struct Sources {
    root: PathBuf,
}

impl Sources {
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
    pub fn table(&self) -> Result<Table, Error> {
        Ok(Table::parse(&read(&self.table_path())?)?)
    }

    /// Reads the kernel manifest.
    pub fn manifest(&self) -> Result<Manifest, Error> {
        Ok(Manifest::parse(&read(&self.kernel_dir().join("manifest.toml"))?)?)
    }
}

pub(crate) fn read(path: &Path) -> Result<String, Error> {
    at(path, fs::read_to_string)
}

pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    at(path, |path| fs::write(path, contents))
}
