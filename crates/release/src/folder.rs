//! Files, with errors that name them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// Nothing in a release comes near this, so a larger file or archive is not read into memory.
pub(crate) const MOST_BYTES: u64 = 1 << 30;

/// Reads a regular file; a pipe or a device might never end.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let cannot = || format!("cannot read {}", path.display());
    let metadata = fs::metadata(path).with_context(cannot)?;
    ensure!(metadata.is_file(), "{} is not a regular file", path.display());
    ensure!(metadata.len() <= MOST_BYTES, "{} is larger than 1 GiB", path.display());
    fs::read(path).with_context(cannot)
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    decode(&read(path)?).with_context(|| format!("{} is not text", path.display()))
}

/// Takes UTF-8, and the UTF-16 that Windows PowerShell's `>` writes.
pub(crate) fn decode(bytes: &[u8]) -> Result<String> {
    if let Some(wide) = bytes.strip_prefix(b"\xff\xfe") {
        let units: Vec<_> = wide.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect();
        return Ok(String::from_utf16(&units)?);
    }
    Ok(str::from_utf8(bytes)?.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("cannot use {}", path.display()))
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value)? + "\n").into_bytes())
}

/// Replaces the file, which may be a read-only copy from the Nix store, or a link.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let written = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// What a folder holds, by name.
pub(crate) fn entries(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let cannot = || format!("cannot list the folder {}", folder.display());
    let mut entries = BTreeMap::new();
    for entry in fs::read_dir(folder).with_context(cannot)? {
        let entry = entry.with_context(cannot)?;
        let name = entry.file_name().into_string();
        let name = name.map_err(|name| anyhow!("the file name {name:?} is not UTF-8"))?;
        entries.insert(name, entry.path());
    }
    Ok(entries)
}

/// Every file under a folder, by its path within it.
pub(crate) fn tree(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let mut files = BTreeMap::new();
    for (name, path) in entries(folder)? {
        if path.is_dir() {
            for (rest, file) in tree(&path)? {
                files.insert(format!("{name}/{rest}"), file);
            }
        } else {
            files.insert(name, path);
        }
    }
    Ok(files)
}

/// Whether a name stays inside its folder, and means the same to every system, shell and URL.
pub(crate) fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c))
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}
