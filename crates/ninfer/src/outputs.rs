//! Small files that a command writes: all of them whole, or no trace of any.

use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::take;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;

use crate::interrupts::SignalDeferral;

/// Dropping this without [`commit`](Self::commit) removes its files and the folders that it made.
pub(crate) struct StagedFiles {
    files: Vec<StagedFile>,
    /// Outermost first.
    new_folders: Vec<PathBuf>,
    _interrupts: SignalDeferral,
}

struct StagedFile {
    temporary: TempPath,
    destination: PathBuf,
}

impl StagedFiles {
    pub(crate) fn begin() -> Result<Self> {
        Ok(Self {
            files: Vec::new(),
            new_folders: Vec::new(),
            _interrupts: SignalDeferral::begin()?,
        })
    }

    pub(crate) fn write(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.stage(path, bytes).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Gives each file its name, in place of any that had it.
    pub(crate) fn commit(mut self) -> Result<()> {
        for StagedFile { temporary, destination } in take(&mut self.files) {
            let renamed = temporary.persist(&destination).map_err(|failure| failure.error);
            renamed.with_context(|| format!("cannot write {}", destination.display()))?;
        }
        self.new_folders.clear();
        Ok(())
    }

    /// Writes a file under a temporary name.
    fn stage(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        let absent: Vec<_> = folder.ancestors().take_while(|it| !it.exists()).collect();
        self.new_folders.extend(absent.into_iter().rev().map(PathBuf::from));
        fs::create_dir_all(folder)?;
        // The file is made here, since those that `tempfile` makes can be read only by their owner.
        let staged = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        let (mut file, temporary) = staged.into_parts();
        self.files.push(StagedFile { temporary, destination: path.into() });
        file.write_all(bytes)
    }
}

impl Drop for StagedFiles {
    fn drop(&mut self) {
        self.files.clear();
        for folder in self.new_folders.iter().rev() {
            // One that another program has put a file in since is not ours to remove.
            let _ = fs::remove_dir(folder);
        }
    }
}
