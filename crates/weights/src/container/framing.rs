//! The binary headers, and how split files join into one payload.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::directory::FileRecord;
use crate::error::{At, require, within};
use crate::file_names::sibling;
use crate::signature::{self, FileKind};
use crate::{Blob, Error, FileFault, limits};

pub(super) const ENTRY_MAGIC: [u8; 8] = *b"NINFER\0\x03";
pub(super) const PART_MAGIC: [u8; 8] = *b"NINPRT\0\x03";
pub(super) const HEADER_BYTES: u64 = 32;
/// Every payload starts at a multiple of this.
pub(super) const PAGE: u64 = 4096;
/// Between an entry file's name and a continuation's number.
pub(super) const PART_INFIX: &str = ".part-";

/// The start of an entry file.
pub(super) struct EntryHeader {
    pub(super) version: u8,
    pub(super) json: Blob,
    pub(super) payload_start: u64,
}

impl EntryHeader {
    pub(super) fn read(file: &Blob) -> Result<Self, FileFault> {
        let [version] = file.array(7)?;
        let header_bytes = match version {
            0 => return Err(FileFault::damaged("its version is 0")),
            1 | 2 => 16,
            3 => HEADER_BYTES,
            _ => {
                return Err(FileFault::TooNew {
                    kind: ".ninfer",
                    found: version.into(),
                    newest: 3,
                });
            }
        };
        let json = file.claim(header_bytes, u64::from_le_bytes(file.array(8)?))?;
        let payload_start = (header_bytes + json.len() as u64).next_multiple_of(PAGE);
        Ok(Self { version, json, payload_start })
    }

    /// The paths of all the files, and their payloads as one address space.
    pub(super) fn join_payloads(
        &self,
        path: &Path,
        entry: &Blob,
        records: &[FileRecord],
    ) -> Result<(Vec<PathBuf>, Blob), Error> {
        let paths = list_paths(path, records).at(path)?;
        let set_id = entry.array(16).at(path)?;
        let mut payloads = vec![payload(entry, self.payload_start, &records[0]).at(path)?];
        for (index, (path, record)) in paths.iter().zip(records).enumerate().skip(1) {
            payloads.push(open_part(path, index, set_id, record).at(path)?);
        }
        Ok((paths, Blob::join(payloads)))
    }
}

fn list_paths(entry: &Path, records: &[FileRecord]) -> Result<Vec<PathBuf>, FileFault> {
    within(records.len(), limits::FILES, "files")?;
    require!(
        records.first().is_some_and(|first| first.path.is_none()),
        "it does not list itself first"
    );
    let mut paths = vec![entry.to_owned()];
    for record in &records[1..] {
        paths.push(sibling(entry, record.path.as_deref().unwrap_or_default())?);
    }
    require!(paths.iter().collect::<BTreeSet<_>>().len() == paths.len(), "it lists a file twice");
    Ok(paths)
}

fn open_part(
    path: &Path,
    index: usize,
    set_id: [u8; 16],
    record: &FileRecord,
) -> Result<Blob, FileFault> {
    let file = Blob::map_part(path)?;
    signature::expect(&file, FileKind::ContainerPart)?;
    let belongs = file.array(0)? == PART_MAGIC && file.array(16)? == set_id;
    require!(belongs, "it belongs to another conversion than the entry file does");
    let found = u64::from_le_bytes(file.array(8)?);
    require!(found == index as u64, "it is part {found}, under the name of part {index}");
    payload(&file, PAGE, record)
}

fn payload(file: &Blob, start: u64, record: &FileRecord) -> Result<Blob, FileFault> {
    require!(record.payload_bytes > 0, "it has an empty payload");
    let payload = file.claim(start, record.payload_bytes)?;
    let extra = file.len() as u64 - start - record.payload_bytes;
    require!(extra == 0, "it is {extra} bytes longer than its directory says");
    Ok(payload)
}

/// Where an entry file's first continuation is written.
pub(crate) fn first_continuation(entry: &Path) -> PathBuf {
    let mut path = entry.as_os_str().to_owned();
    path.push(format!("{PART_INFIX}0001"));
    path.into()
}

/// The entry file's path, if `part` still has the name that it was written with.
pub(crate) fn entry_of(part: &Path) -> Option<PathBuf> {
    Some(part.with_file_name(part.file_name()?.to_str()?.rsplit_once(PART_INFIX)?.0))
}
