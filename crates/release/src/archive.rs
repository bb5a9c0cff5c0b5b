//! Archives whose bytes depend on nothing but their members.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Cursor, Read, Write};

use anyhow::{Result, ensure};
use lzma_rust2::{XzOptions, XzReader, XzWriter};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, System, ZipArchive, ZipWriter};

use crate::folder::MOST_BYTES;

/// The start of 1980, which is the earliest time that zip can hold.
const TIME: u64 = 315_532_800;

#[derive(PartialEq, Eq)]
pub(crate) struct Member {
    pub(crate) bytes: Vec<u8>,
    pub(crate) executable: bool,
}

impl Member {
    pub(crate) fn plain(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), executable: false }
    }

    fn mode(&self) -> u32 {
        if self.executable { 0o755 } else { 0o644 }
    }
}

/// Files by their paths, which is also their order in an archive.
pub(crate) type Members = BTreeMap<String, Member>;

#[derive(Clone, Copy)]
pub(crate) enum Format {
    TarXz,
    Zip,
}

impl Format {
    pub(crate) fn of(name: &str) -> Option<Self> {
        [Self::TarXz, Self::Zip].into_iter().find(|format| name.ends_with(format.suffix()))
    }

    pub(crate) fn suffix(self) -> &'static str {
        match self {
            Self::TarXz => ".tar.xz",
            Self::Zip => ".zip",
        }
    }

    pub(crate) fn write(self, members: &Members) -> Result<Vec<u8>> {
        match self {
            Self::TarXz => write_tar(members),
            Self::Zip => write_zip(members),
        }
    }

    /// Reads into memory only, so a member's path cannot reach the disk.
    pub(crate) fn read(self, bytes: &[u8]) -> Result<Members> {
        let (mut members, mut room) = (Members::new(), MOST_BYTES);
        let mut add = |path: String, mode: u32, size: u64, data: &mut dyn Read| {
            ensure!(size <= room, "it unpacks to more than 1 GiB");
            room -= size;
            let mut bytes = Vec::new();
            data.take(size + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 == size, "{path:?} is not as long as its header says");
            members.insert(path, Member { bytes, executable: mode & 0o100 != 0 });
            Ok(())
        };
        match self {
            Self::TarXz => {
                let mut tar = tar::Archive::new(XzReader::new(bytes, false).take(2 * MOST_BYTES));
                for entry in tar.entries()? {
                    let mut entry = entry?;
                    if !entry.header().entry_type().is_dir() {
                        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
                        add(path, entry.header().mode()?, entry.size(), &mut entry)?;
                    }
                }
                // The checksum follows the last member.
                io::copy(&mut tar.into_inner(), &mut io::sink())?;
            }
            Self::Zip => {
                let mut zip = ZipArchive::new(Cursor::new(bytes))?;
                for index in 0..zip.len() {
                    let mut file = zip.by_index(index)?;
                    if !file.is_dir() {
                        let path = file.name()?.into_owned();
                        add(path, file.unix_mode().unwrap_or(0), file.size(), &mut file)?;
                    }
                }
            }
        }
        Ok(members)
    }
}

fn write_tar(members: &Members) -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(XzWriter::new(Vec::new(), XzOptions::with_preset(6))?);
    let mut append = |path: &str, kind, mode, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(TIME);
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, path, bytes)
    };
    let mut folders = BTreeSet::new();
    for (path, member) in members {
        for (end, _) in path.match_indices('/') {
            if folders.insert(&path[..=end]) {
                append(&path[..=end], tar::EntryType::Directory, 0o755, &[])?;
            }
        }
        append(path, tar::EntryType::Regular, member.mode(), &member.bytes)?;
    }
    Ok(tar.into_inner()?.finish()?)
}

fn write_zip(members: &Members) -> Result<Vec<u8>> {
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Deflated)
        .compression_level(Some(9))
        .last_modified_time(DateTime::default())
        .system(System::Unix);
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (path, member) in members {
        zip.start_file(path, options.unix_permissions(member.mode()))?;
        zip.write_all(&member.bytes)?;
    }
    Ok(zip.finish()?.into_inner())
}
