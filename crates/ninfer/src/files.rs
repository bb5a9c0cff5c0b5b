//! The small files that users name on the command line.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::stdin;

/// What messages call the file at `path`.
pub(crate) fn name(path: &Path) -> String {
    if path == Path::new(stdin::NAME) { "stdin".into() } else { path.display().to_string() }
}

/// All of a file or pipe of at most `limit_mib`. The path `-` is stdin.
pub(crate) fn read(path: &Path, limit_mib: u64) -> Result<Vec<u8>> {
    let limit = limit_mib << 20;
    let mut bytes = Vec::new();
    open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", name(path)))?;
    ensure!(bytes.len() as u64 <= limit, "{} is over the limit of {limit_mib} MiB", name(path));
    Ok(bytes)
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    if path == Path::new(stdin::NAME) {
        Ok(Box::new(stdin::open()?))
    } else {
        Ok(Box::new(File::open(path)?))
    }
}

/// UTF-8 text without what editors add: a byte-order mark, and carriage returns at line ends.
pub(crate) fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    let bytes = read(path, limit_mib)?;
    let path = name(path);
    let text = match str::from_utf8(&bytes) {
        Ok(text) => text.strip_prefix('\u{feff}').unwrap_or(text),
        Err(error) => {
            bail!("{path} is not UTF-8 at byte {}; save it as UTF-8", error.valid_up_to())
        }
    };
    ensure!(!text.contains('\0'), "{path} has a NUL byte, as UTF-16 does; save it as UTF-8 text");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
