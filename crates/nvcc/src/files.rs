//! File operations whose errors name the file.

use std::path::Path;
use std::{fs, io};

use crate::error::Error;

/// Runs `operation` on `path`.
pub(crate) fn with_path<'a, T>(
    path: &'a Path,
    operation: impl FnOnce(&'a Path) -> io::Result<T>,
) -> Result<T, Error> {
    operation(path).map_err(|cause| Error::File { path: path.to_owned(), cause })
}

pub(crate) fn read(path: &Path) -> Result<String, Error> {
    with_path(path, fs::read_to_string)
}

pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    with_path(path, |path| fs::write(path, contents))
}
