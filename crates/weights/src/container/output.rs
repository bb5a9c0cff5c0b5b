//! The files of a container being written. They take their final names only when complete.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use sha2::{Digest, Sha256};

use super::directory::{Directory, FileRecord};
use super::framing::{ENTRY_MAGIC, HEADER_BYTES, PAGE, PART_INFIX, PART_MAGIC};
use crate::blob::overlaps;
use crate::error::At;
use crate::{Error, FileFault, json, limits};

pub(super) struct OutputFiles {
    json: Vec<u8>,
    /// Pairs of an offset in the payload and the file whose share starts there.
    files: Vec<(usize, PartialFile)>,
}

/// A file under a temporary name. It is removed unless it is renamed first.
struct PartialFile {
    path: PathBuf,
    temporary: Option<PathBuf>,
    file: Mutex<File>,
    payload_start: u64,
}

impl OutputFiles {
    pub(super) fn create(
        path: &Path,
        mut directory: Directory,
        max_file_bytes: u64,
        sources: &[PathBuf],
    ) -> Result<Self, Error> {
        let json = split(path, &mut directory, max_file_bytes).at(path)?;
        let reread = json::parse::<Directory>(&json.clone().into());
        reread.and_then(|directory| directory.check_limits()).map_err(too_large).at(path)?;
        let sources: Vec<_> =
            sources.iter().filter_map(|source| source.canonicalize().ok()).collect();
        let mut files = Vec::new();
        let mut offset = 0;
        for FileRecord { path: name, payload_bytes } in directory.files {
            let (path, payload_start) = match name {
                None => (path.to_owned(), HEADER_BYTES + json.len() as u64),
                Some(name) => (path.with_file_name(name), PAGE),
            };
            let partial =
                PartialFile::create(&path, payload_start, payload_bytes, &sources).at(&path)?;
            files.push((offset, partial));
            offset += payload_bytes as usize;
        }
        Ok(Self { json, files })
    }

    /// Writes at an offset in the payload. Any number of threads may.
    pub(super) fn write(&self, offset: u64, mut bytes: &[u8]) -> Result<(), Error> {
        for (partial, range) in
            overlaps(&self.files, offset as usize..offset as usize + bytes.len())
        {
            let (part, rest) = bytes.split_at(range.len());
            partial.write(partial.payload_start + range.start as u64, part).at(&partial.path)?;
            bytes = rest;
        }
        Ok(())
    }

    /// Writes the headers, with a set id made from the directory and the payload's digest.
    pub(super) fn finish(mut self, content: Sha256) -> Result<Vec<PathBuf>, Error> {
        let mut set_id = content.chain_update(&self.json).finalize()[..16].to_vec();
        // The marks of a version 8 UUID.
        set_id[6] = set_id[6] & 0x0f | 0x80;
        set_id[8] = set_id[8] & 0x3f | 0x80;
        for (index, (_, partial)) in self.files.iter().enumerate() {
            let header = match index {
                0 => {
                    [&ENTRY_MAGIC, &(self.json.len() as u64).to_le_bytes(), &set_id[..], &self.json]
                        .concat()
                }
                _ => [&PART_MAGIC, &(index as u64).to_le_bytes(), &set_id[..]].concat(),
            };
            partial.write(0, &header).at(&partial.path)?;
            partial.file().sync_all().at(&partial.path)?;
        }
        // The entry comes last, so that it never leads to a missing part.
        for (_, partial) in self.files.iter_mut().rev() {
            partial.rename().at(&partial.path)?;
        }
        Ok(self.files.iter().map(|(_, partial)| partial.path.clone()).collect())
    }
}

fn too_large(cause: FileFault) -> FileFault {
    FileFault::Unwritable(match cause {
        FileFault::OverLimit { what, limit } => {
            format!("it would pass the limit of {limit} {what}")
        }
        _ => format!("it would pass the limit of {} parameters", limits::ENTRIES),
    })
}

/// Fills in the directory's files, and returns its JSON, padded up to the payload.
fn split(
    path: &Path,
    directory: &mut Directory,
    max_file_bytes: u64,
) -> Result<Vec<u8>, FileFault> {
    let unwritable = |reason: &str| Err(FileFault::Unwritable(reason.into()));
    let Some(name) = path.file_name().and_then(|name| name.to_str()).filter(|_| !path.is_dir())
    else {
        return unwritable("give the name of a file, in UTF-8");
    };
    let payload = directory.objects.last().map_or(0, |last| last.offset + last.bytes);
    let text = directory.components.0.get("text");
    if payload == 0 || !text.is_some_and(|text| text.config.get().starts_with('{')) {
        return unwritable("a container needs a tensor, and a text component with a config");
    }
    // The list of files depends on where the payload starts, and that on the list's length.
    let mut payload_start = PAGE;
    loop {
        directory.files.clear();
        let mut left = payload;
        let mut room = max_file_bytes.saturating_sub(payload_start);
        while left > 0 {
            let index = directory.files.len();
            let payload_bytes = if left <= room { left } else { room / PAGE * PAGE };
            if payload_bytes == 0 || index == limits::FILES {
                return unwritable("the size limit for each file is too small; raise it");
            }
            let path = (index > 0).then(|| format!("{name}{PART_INFIX}{index:04}"));
            directory.files.push(FileRecord { path, payload_bytes });
            left -= payload_bytes;
            room = max_file_bytes - PAGE;
        }
        let mut json = serde_json::to_vec(directory).expect("a directory serialises");
        let needed = (HEADER_BYTES + json.len() as u64).next_multiple_of(PAGE);
        if needed <= payload_start {
            json.resize((payload_start - HEADER_BYTES) as usize, b' ');
            return Ok(json);
        }
        payload_start = needed;
    }
}

impl PartialFile {
    fn create(
        path: &Path,
        payload_start: u64,
        payload_bytes: u64,
        sources: &[PathBuf],
    ) -> Result<Self, FileFault> {
        // A fixed name, so that another attempt reuses what an interrupted one left.
        let temporary = path.with_added_extension("partial");
        for taken in [path, &temporary].into_iter().filter_map(|path| path.canonicalize().ok()) {
            if sources.contains(&taken) {
                let reason = "it is the model being converted; choose another name";
                return Err(FileFault::Unwritable(reason.into()));
            }
            if !taken.is_file() {
                return Err(FileFault::Unwritable(
                    "it is not a regular file; choose another name".into(),
                ));
            }
        }
        let file = File::options().write(true).create(true).truncate(false).open(&temporary)?;
        // A file system without locks is no reason to stop.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(FileFault::Unwritable(
                "another process is writing it; wait for that one".into(),
            ));
        }
        let partial = Self {
            path: path.to_owned(),
            temporary: Some(temporary),
            file: Mutex::new(file),
            payload_start,
        };
        partial.file().set_len(0)?;
        partial.file().set_len(payload_start + payload_bytes)?;
        Ok(partial)
    }

    fn file(&self) -> std::sync::MutexGuard<'_, File> {
        self.file.lock().expect("no thread panics")
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.file();
        file.seek(SeekFrom::Start(offset))?;
        file.write_all(bytes)
    }

    fn rename(&mut self) -> io::Result<()> {
        if let Some(temporary) = &self.temporary {
            fs::rename(temporary, &self.path)?;
        }
        self.temporary = None;
        Ok(())
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            // The failure that led here is the one to report.
            let _ = fs::remove_file(temporary);
        }
    }
}
