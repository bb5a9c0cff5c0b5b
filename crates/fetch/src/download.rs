//! One file, from the hub into a snapshot.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::Error;
use crate::cache::{Repository, create_parent};
use crate::id::is_hex;
use crate::remote::{Remote, RemoteFile};

/// How far the work on one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// What is being done.
    pub stage: DownloadStage,
    /// Bytes so far in this stage, with those of an earlier run.
    pub done: u64,
    /// Its size, if the hub told.
    pub total: Option<u64>,
}

/// What is being done to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DownloadStage {
    /// Another process is downloading it.
    Waiting,
    /// Bytes are arriving.
    Downloading,
    /// Its checksum is being computed.
    Verifying,
}

type StageReporter<'a> = &'a mut dyn FnMut(DownloadStage, u64);

pub(crate) fn fetch(
    remote: &mut Remote,
    repository: &Repository,
    commit: &str,
    file: &RemoteFile,
    progress: &mut dyn FnMut(Progress),
) -> Result<(), Error> {
    let report =
        &mut |stage, done| progress(Progress { file: &file.name, stage, done, total: file.size });
    let _lock = lock(&repository.lock(&file.etag), report)?;
    if repository.has(commit, &file.name) {
        return Ok(());
    }
    let blob = repository.blob(&file.etag);
    let is_whole = |found: fs::Metadata| file.size.is_none_or(|size| size == found.len());
    let is_new = !fs::metadata(&blob).is_ok_and(is_whole);
    if is_new {
        let partial = blob.with_added_extension("incomplete");
        let resumed = partial.exists();
        let outcome = match complete(remote, file, &partial, report) {
            // The damage may be in what an earlier run left.
            Err(Error::Damaged { .. }) if resumed => complete(remote, file, &partial, report),
            outcome => outcome,
        };
        // A partial file is kept to be resumed, but an empty one saves nothing.
        if outcome.is_err() && fs::metadata(&partial).is_ok_and(|found| found.len() == 0) {
            fs::remove_file(&partial).ok();
        }
        outcome?;
        fs::rename(&partial, &blob).map_err(Error::at(&blob))?;
    }
    repository.link(commit, &file.name, &file.etag, is_new)
}

/// Holds off other downloads of a blob, `huggingface_hub`'s too, until the result is dropped.
fn lock(path: &Path, report: StageReporter) -> Result<File, Error> {
    let file = open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            report(DownloadStage::Waiting, 0);
            file.lock().map_err(Error::at(path))?;
        }
        // Some network file systems have no locks. The checks on the finished file still hold.
        Ok(()) | Err(TryLockError::Error(_)) => {}
    }
    Ok(file)
}

fn open(path: &Path) -> Result<File, Error> {
    create_parent(path)?;
    let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
    opened.map_err(Error::at(path))
}

/// Brings the partial file to its full, checked length, or removes it if it is damaged.
fn complete(
    remote: &mut Remote,
    file: &RemoteFile,
    path: &Path,
    report: StageReporter,
) -> Result<(), Error> {
    let mut partial = open(path)?;
    let length = receive(remote, file, &mut partial, path, report)?;
    let Some(reason) = damage(file, &mut partial, length, report).map_err(Error::at(path))? else {
        return partial.sync_all().map_err(Error::at(path));
    };
    drop(partial);
    fs::remove_file(path).map_err(Error::at(path))?;
    Err(Error::Damaged { what: file.label.clone(), reason })
}

/// Appends to the partial file until the hub has sent all of it, and returns its length.
fn receive(
    remote: &mut Remote,
    file: &RemoteFile,
    partial: &mut File,
    path: &Path,
    report: StageReporter,
) -> Result<u64, Error> {
    let size = file.size.unwrap_or(u64::MAX);
    let mut length = partial.seek(io::SeekFrom::End(0)).map_err(Error::at(path))?;
    let mut furthest = length;
    let mut retry = remote.retry(&file.label);
    while length < size {
        report(DownloadStage::Downloading, length);
        let from = length;
        let mut written = Ok(());
        let outcome = remote.read(file, from, &mut |bytes| {
            written = partial.write_all(bytes);
            length += bytes.len() as u64;
            report(DownloadStage::Downloading, length.min(size));
            written.is_ok() && length <= size
        });
        written.map_err(Error::at(path))?;
        let cannot_resume = match &outcome {
            Ok(head) => head.status == 416,
            Err(error) => error.is_range_error(),
        };
        if cannot_resume && from > 0 {
            partial.set_len(0).and_then(|()| partial.rewind()).map_err(Error::at(path))?;
            length = 0;
            continue;
        }
        if length > furthest {
            furthest = length;
            retry.advanced();
        }
        // An answer without a length looks whole even when it was cut.
        let may_be_cut = file.size.is_some() && length == furthest && length > from;
        if retry.settle(outcome)?.is_some() && !may_be_cut {
            break;
        }
    }
    Ok(length)
}

/// What is wrong with a file that has arrived, if anything.
fn damage(
    file: &RemoteFile,
    partial: &mut File,
    length: u64,
    report: StageReporter,
) -> io::Result<Option<String>> {
    if let Some(size) = file.size.filter(|&size| size != length) {
        return Ok(Some(format!("{length} bytes in place of {size}")));
    }
    if !is_hex(&file.etag, 64) {
        return Ok(None);
    }
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    let mut done = 0;
    partial.rewind()?;
    while let count @ 1.. = partial.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
        done += count as u64;
        report(DownloadStage::Verifying, done);
    }
    let digest: String = hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok((!digest.eq_ignore_ascii_case(&file.etag)).then(|| "its SHA-256 is wrong".into()))
}
