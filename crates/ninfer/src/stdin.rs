//! Standard input, as a source of text.

use std::io::{self, BufRead, IsTerminal, StdinLock};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tracing::warn;

/// What stands for it where a flag takes a file.
pub(crate) const NAME: &str = "-";
/// How long stdin may be silent before the user is told why nothing is happening.
const PATIENCE: Duration = Duration::from_secs(3);

/// Waits for the first byte, or the end.
///
/// A slow program's pipe looks just like one that a parent left open and will never write to. Giving
/// up would answer without the text, so this waits, and says why nothing is happening.
pub(crate) fn open() -> io::Result<StdinLock<'static>> {
    let mut stdin = io::stdin().lock();
    let (waiting, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            warn!("waiting for text on stdin; if none will come, close it or give --no-stdin");
        }
    });
    stdin.fill_buf()?;
    drop(waiting);
    Ok(stdin)
}

/// Whether it is a pipe, a socket or a file: not a terminal, nor the null device.
pub(crate) fn is_redirected() -> bool {
    !io::stdin().is_terminal() && !system::is_device()
}

/// Whether reading `path` reads it, as with `/dev/stdin`.
pub(crate) fn is_named_by(path: &Path) -> bool {
    path == Path::new(NAME) || system::is_same_file(path)
}

#[cfg(unix)]
mod system {
    use std::fs::{File, Metadata};
    use std::io;
    use std::os::fd::AsFd;
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    use std::path::Path;

    fn metadata() -> io::Result<Metadata> {
        File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()
    }

    pub(super) fn is_device() -> bool {
        metadata().is_ok_and(|stdin| stdin.file_type().is_char_device())
    }

    pub(super) fn is_same_file(path: &Path) -> bool {
        match (metadata(), path.metadata()) {
            (Ok(stdin), Ok(file)) => stdin.dev() == file.dev() && stdin.ino() == file.ino(),
            _ => false,
        }
    }
}

/// Windows has no path for stdin, and its null device reads as an empty file.
#[cfg(not(unix))]
mod system {
    pub(super) fn is_device() -> bool {
        false
    }

    pub(super) fn is_same_file(_: &std::path::Path) -> bool {
        false
    }
}
