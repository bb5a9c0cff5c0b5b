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
use crate::{Cause, Error, json, limits};

pub(super) struct Output {
    json: Vec<u8>,
    /// Each file, after the offset of its share of the payload.
    files: Vec<(usize, Draft)>,
}

/// A file under a temporary name. It is removed unless it is renamed first.
struct Draft {
    path: PathBuf,
    temporary: Option<PathBuf>,
    file: Mutex<File>,
    payload_start: u64,
}

impl Output {
    pub(super) fn create(
        path: &Path,
        mut directory: Directory,
        cap: u64,
        sources: &[PathBuf],
    ) -> Result<Self, Error> {
        let json = split(path, &mut directory, cap).at(path)?;
        let reread = json::parse::<Directory>(&json.clone().into());
        reread.and_then(|directory| directory.check_limits()).map_err(too_large).at(path)?;
        let sources: Vec<_> =
            sources.iter().filter_map(|source| source.canonicalize().ok()).collect();
        let (mut files, mut offset) = (Vec::new(), 0);
        for FileRecord { path: name, payload_bytes } in directory.files {
            let (path, payload_start) = match name {
                None => (path.to_owned(), HEADER_BYTES + json.len() as u64),
                Some(name) => (path.with_file_name(name), PAGE),
            };
            files.push((
                offset,
                Draft::create(&path, payload_start, payload_bytes, &sources).at(&path)?,
            ));
            offset += payload_bytes as usize;
        }
        Ok(Self { json, files })
    }

    /// Writes at an offset in the payload. Any number of threads may.
    pub(super) fn write(&self, offset: u64, mut bytes: &[u8]) -> Result<(), Error> {
        for (draft, range) in overlaps(&self.files, offset as usize..offset as usize + bytes.len())
        {
            let (part, rest) = bytes.split_at(range.len());
            draft.write(draft.payload_start + range.start as u64, part).at(&draft.path)?;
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
        for (index, (_, draft)) in self.files.iter().enumerate() {
            let header = match index {
                0 => {
                    [&ENTRY_MAGIC, &(self.json.len() as u64).to_le_bytes(), &set_id[..], &self.json]
                        .concat()
                }
                _ => [&PART_MAGIC, &(index as u64).to_le_bytes(), &set_id[..]].concat(),
            };
            draft.write(0, &header).and_then(|()| draft.file().sync_all()).at(&draft.path)?;
        }
        // The entry comes last, so that it never leads to a missing part.
        for (_, draft) in self.files.iter_mut().rev() {
            draft.rename().at(&draft.path)?;
        }
        Ok(self.files.iter().map(|(_, draft)| draft.path.clone()).collect())
    }
}

fn too_large(cause: Cause) -> Cause {
    Cause::Unwritable(match cause {
        Cause::OverLimit { what, limit } => format!("it would pass the limit of {limit} {what}"),
        _ => format!("it would pass the limit of {} parameters", limits::ENTRIES),
    })
}

/// Fills in the directory's files, and returns its JSON, padded up to the payload.
fn split(path: &Path, directory: &mut Directory, cap: u64) -> Result<Vec<u8>, Cause> {
    let unwritable = |reason: &str| Err(Cause::Unwritable(reason.into()));
    let Some(name) = path.file_name().and_then(|name| name.to_str()).filter(|_| !path.is_dir())
    else {
        return unwritable("give the name of a file, in UTF-8");
    };
    let payload = directory.objects.last().map_or(0, |last| last.offset + last.bytes);
    if payload == 0
        || !directory
            .components
            .0
            .get("text")
            .is_some_and(|text| text.config.get().starts_with('{'))
    {
        return unwritable("a container needs a tensor, and a text component with a config");
    }
    // The list of files depends on where the payload starts, and that on the list's length.
    let mut payload_start = PAGE;
    loop {
        directory.files.clear();
        let (mut left, mut room) = (payload, cap.saturating_sub(payload_start));
        while left > 0 {
            let index = directory.files.len();
            let payload_bytes = if left <= room { left } else { room / PAGE * PAGE };
            if payload_bytes == 0 || index == limits::FILES {
                return unwritable("the size limit for each file is too small; raise it");
            }
            let path = (index > 0).then(|| format!("{name}{PART_INFIX}{index:04}"));
            directory.files.push(FileRecord { path, payload_bytes });
            (left, room) = (left - payload_bytes, cap - PAGE);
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

impl Draft {
    fn create(
        path: &Path,
        payload_start: u64,
        payload_bytes: u64,
        sources: &[PathBuf],
    ) -> Result<Self, Cause> {
        // A fixed name, so that another attempt reuses what an interrupted one left.
        let temporary = path.with_added_extension("partial");
        for taken in [path, &temporary].into_iter().filter_map(|path| path.canonicalize().ok()) {
            if sources.contains(&taken) {
                let reason = "it is the model being converted; choose another name";
                return Err(Cause::Unwritable(reason.into()));
            }
            if !taken.is_file() {
                return Err(Cause::Unwritable(
                    "it is not a regular file; choose another name".into(),
                ));
            }
        }
        let file = File::options().write(true).create(true).truncate(false).open(&temporary)?;
        // A file system without locks is no reason to stop.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Cause::Unwritable(
                "another process is writing it; wait for that one".into(),
            ));
        }
        let draft = Self {
            path: path.to_owned(),
            temporary: Some(temporary),
            file: Mutex::new(file),
            payload_start,
        };
        draft.file().set_len(0)?;
        draft.file().set_len(payload_start + payload_bytes)?;
        Ok(draft)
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
        self.temporary.iter().try_for_each(|temporary| fs::rename(temporary, &self.path))?;
        self.temporary = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            // The failure that led here is the one to report.
            let _ = fs::remove_file(temporary);
        }
    }
}
