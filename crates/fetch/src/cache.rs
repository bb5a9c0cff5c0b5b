//! The layout of the hub cache.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock
//! models--OWNER--NAME/blobs/ETAG               the bytes; ETAG.incomplete until they are checked
//!                     snapshots/COMMIT/FILE    a link to a blob, or the file itself
//!                     refs/REVISION            a commit
//!                     .listings/COMMIT         ours alone: the commit's files, fetched or not
//! ```

use std::fs;
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use crate::id::{is_commit, stays_inside};
use crate::remote::Listing;
use crate::settings::HubSettings;
use crate::{Error, ModelId};

pub(crate) struct Repository {
    folder: PathBuf,
    locks: PathBuf,
    symlinks: bool,
}

impl Repository {
    pub(crate) fn new(settings: &HubSettings, id: &ModelId) -> Self {
        let name = format!("models--{}", id.repository.replace('/', "--"));
        Self {
            folder: settings.cache.join(&name),
            locks: settings.cache.join(".locks").join(name),
            symlinks: settings.symlinks,
        }
    }

    pub(crate) fn lock(&self, etag: &str) -> PathBuf {
        self.locks.join(format!("{etag}.lock"))
    }

    pub(crate) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// A file or folder of a snapshot; the empty name gives the snapshot itself.
    pub(crate) fn path(&self, commit: &str, name: &str) -> PathBuf {
        let mut path = self.folder.join("snapshots").join(commit);
        path.extend(name.split_terminator('/'));
        path
    }

    pub(crate) fn has(&self, commit: &str, name: &str) -> bool {
        self.path(commit, name).is_file()
    }

    /// What a revision held when it was last fetched. For a snapshot that another tool made, that
    /// is only the files which are there.
    pub(crate) fn listing(&self, revision: &str) -> Option<Listing> {
        let commit = if is_commit(revision) {
            revision.into()
        } else {
            fs::read_to_string(self.folder.join("refs").join(revision)).ok()?
        };
        let commit = Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))?;
        let mut files = Vec::new();
        match fs::read_to_string(self.folder.join(".listings").join(&commit)) {
            Ok(saved) => files.extend(saved.lines().map(String::from)),
            Err(_) => walk(&self.path(&commit, ""), "", &mut files).ok()?,
        }
        files.retain(|name| stays_inside(name));
        Some(Listing { commit, files })
    }

    pub(crate) fn save_listing(&self, listing: &Listing) -> Result<(), Error> {
        save(&self.folder.join(".listings").join(&listing.commit), &listing.files.join("\n"))
    }

    pub(crate) fn save_revision(&self, revision: &str, commit: &str) -> Result<(), Error> {
        if revision == commit {
            Ok(())
        } else {
            save(&self.folder.join("refs").join(revision), commit)
        }
    }

    /// Puts a blob into a snapshot. Without symbolic links, as on most Windows machines, a new
    /// blob moves there, and one that other snapshots may use is copied.
    pub(crate) fn link(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        is_new: bool,
    ) -> Result<(), Error> {
        let path = self.path(commit, name);
        let blob = self.blob(etag);
        create_parent(&path)?;
        // A link whose blob was deleted may be in the way.
        fs::remove_file(&path).ok();
        let up = std::iter::repeat_n("..", name.split('/').count() + 1);
        let target: PathBuf = up.chain(["blobs", etag]).collect();
        // Wine reports success, and makes no link.
        if self.symlinks && symlink(&target, &path).is_ok() && path.is_file() {
            return Ok(());
        }
        let moved = if is_new {
            fs::rename(&blob, &path)
        } else {
            let copy = blob.with_added_extension("incomplete");
            let copied = fs::copy(&blob, &copy).and_then(|_| fs::rename(&copy, &path));
            if copied.is_err() {
                // The blob is whole, so nothing would resume from this.
                fs::remove_file(&copy).ok();
            }
            copied
        };
        moved.map_err(Error::at(&path))
    }
}

pub(crate) fn create_parent(path: &Path) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |folder| fs::create_dir_all(folder).map_err(Error::at(folder)))
}

/// Replaces a small file in one step, and leaves it alone if it is right: the cache may be read-only.
fn save(path: &Path, text: &str) -> Result<(), Error> {
    if fs::read_to_string(path).is_ok_and(|saved| saved == text) {
        return Ok(());
    }
    create_parent(path)?;
    let create = |name: &Path| fs::File::create_new(name);
    let write = || {
        let mut file = tempfile::Builder::new().make_in(path.parent().unwrap_or(path), create)?;
        file.write_all(text.as_bytes())?;
        file.persist(path)?;
        Ok(())
    };
    write().map_err(Error::at(path))
}

fn walk(folder: &Path, prefix: &str, files: &mut Vec<String>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type()?.is_dir() {
            walk(&entry.path(), &format!("{name}/"), files)?;
        } else {
            files.push(name);
        }
    }
    Ok(())
}
