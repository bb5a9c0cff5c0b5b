//! Archives whose bytes depend on nothing but the files in them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Cursor, Read, Write};

use anyhow::{Result, ensure};
use lzma_rust2::{XzOptions, XzReader, XzWriter};
use ninfer_plan::ArchiveFormat;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, System, ZipArchive, ZipWriter};

use crate::folder::MOST_BYTES;

/// The start of 1980, which is the earliest time that zip can hold.
const TIME: u64 = 315_532_800;

#[derive(PartialEq, Eq)]
pub(crate) struct ArchiveFile {
    pub(crate) bytes: Vec<u8>,
    pub(crate) executable: bool,
}

impl ArchiveFile {
    pub(crate) fn plain(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), executable: false }
    }

    fn mode(&self) -> u32 {
        if self.executable { 0o755 } else { 0o644 }
    }
}

/// Files by their paths, which is also their order in an archive.
pub(crate) type ArchiveFiles = BTreeMap<String, ArchiveFile>;

pub(crate) fn write(format: ArchiveFormat, files: &ArchiveFiles) -> Result<Vec<u8>> {
    match format {
        ArchiveFormat::TarXz => write_tar(files),
        ArchiveFormat::Zip => write_zip(files),
    }
}

/// Reads into memory only, so a path in the archive cannot reach the disk.
pub(crate) fn read(format: ArchiveFormat, bytes: &[u8]) -> Result<ArchiveFiles> {
    let mut unpacked = Unpacked { files: ArchiveFiles::new(), room: MOST_BYTES };
    match format {
        ArchiveFormat::TarXz => unpacked.read_tar(bytes)?,
        ArchiveFormat::Zip => unpacked.read_zip(bytes)?,
    }
    Ok(unpacked.files)
}

/// The files read so far, and how many more bytes they may take.
struct Unpacked {
    files: ArchiveFiles,
    room: u64,
}

impl Unpacked {
    fn read_tar(&mut self, bytes: &[u8]) -> Result<()> {
        let mut tar = tar::Archive::new(XzReader::new(bytes, false).take(2 * MOST_BYTES));
        for entry in tar.entries()? {
            let mut entry = entry?;
            if !entry.header().entry_type().is_dir() {
                let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
                self.add(path, entry.header().mode()?, entry.size(), &mut entry)?;
            }
        }
        // The xz checksum follows the last file, and is checked only if it is read.
        io::copy(&mut tar.into_inner(), &mut io::sink())?;
        Ok(())
    }

    fn read_zip(&mut self, bytes: &[u8]) -> Result<()> {
        let mut zip = ZipArchive::new(Cursor::new(bytes))?;
        for index in 0..zip.len() {
            let mut file = zip.by_index(index)?;
            if !file.is_dir() {
                let path = file.name()?.into_owned();
                self.add(path, file.unix_mode().unwrap_or(0), file.size(), &mut file)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, path: String, mode: u32, size: u64, data: &mut dyn Read) -> Result<()> {
        ensure!(size <= self.room, "it unpacks to more than 1 GiB");
        self.room -= size;
        let mut bytes = Vec::new();
        data.take(size + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == size, "{path:?} is not as long as its header says");
        self.files.insert(path, ArchiveFile { bytes, executable: mode & 0o100 != 0 });
        Ok(())
    }
}

fn write_tar(files: &ArchiveFiles) -> Result<Vec<u8>> {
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
    for (path, file) in files {
        for (end, _) in path.match_indices('/') {
            if folders.insert(&path[..=end]) {
                append(&path[..=end], tar::EntryType::Directory, 0o755, &[])?;
            }
        }
        append(path, tar::EntryType::Regular, file.mode(), &file.bytes)?;
    }
    Ok(tar.into_inner()?.finish()?)
}

fn write_zip(files: &ArchiveFiles) -> Result<Vec<u8>> {
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Deflated)
        .compression_level(Some(9))
        .last_modified_time(DateTime::default())
        .system(System::Unix);
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (path, file) in files {
        zip.start_file(path, options.unix_permissions(file.mode()))?;
        zip.write_all(&file.bytes)?;
    }
    Ok(zip.finish()?.into_inner())
}
