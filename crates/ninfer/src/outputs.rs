//! Small files that a command writes: all of them whole, or no trace of any.

use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::take;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;

use crate::interrupts::Deferral;

/// Dropping this without [`commit`](Self::commit) removes its files and the folders that it made.
pub(crate) struct Outputs {
    /// Each file under a temporary name, and the name that it is to take.
    drafts: Vec<(TempPath, PathBuf)>,
    /// Outermost first.
    new_folders: Vec<PathBuf>,
    _interrupts: Deferral,
}

impl Outputs {
    pub(crate) fn begin() -> Result<Self> {
        Ok(Self { drafts: Vec::new(), new_folders: Vec::new(), _interrupts: Deferral::begin()? })
    }

    pub(crate) fn write(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.draft(path, bytes).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Gives each file its name, in place of any that had it.
    pub(crate) fn commit(mut self) -> Result<()> {
        for (draft, path) in take(&mut self.drafts) {
            let renamed = draft.persist(&path).map_err(|failure| failure.error);
            renamed.with_context(|| format!("cannot write {}", path.display()))?;
        }
        self.new_folders.clear();
        Ok(())
    }

    fn draft(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        let absent: Vec<_> = folder.ancestors().take_while(|it| !it.exists()).collect();
        self.new_folders.extend(absent.into_iter().rev().map(PathBuf::from));
        fs::create_dir_all(folder)?;
        // The library's own files are private to their owner.
        let draft = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        let (mut file, name) = draft.into_parts();
        self.drafts.push((name, path.into()));
        file.write_all(bytes)
    }
}

impl Drop for Outputs {
    fn drop(&mut self) {
        self.drafts.clear();
        for folder in self.new_folders.iter().rev() {
            // One that another program has put a file in since is not ours to remove.
            let _ = fs::remove_dir(folder);
        }
    }
}
