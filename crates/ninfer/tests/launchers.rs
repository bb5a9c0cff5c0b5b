//! The launchers, beside a script that plays the engine.
#![cfg(unix)]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

// One test: a program that another thread's child still holds open for writing cannot be run.
#[test]
fn launchers_become_the_ninfer_beside_them() {
    for (launcher, subcommand) in [
        (env!("CARGO_BIN_EXE_ninfer-serve"), "serve"),
        (env!("CARGO_BIN_EXE_ninfer-perplexity"), "perplexity"),
    ] {
        let home = tempfile::TempDir::with_prefix("two wörds").unwrap();
        let links = tempfile::tempdir().unwrap();
        fs::copy(launcher, home.path().join("launcher")).unwrap();
        let link = links.path().join("link");
        symlink(home.path().join("launcher"), &link).unwrap();

        let alone = Command::new(&link).output().unwrap();
        assert_eq!(alone.status.code(), Some(1));
        assert!(
            String::from_utf8_lossy(&alone.stderr).contains("keep both programs in one folder")
        );

        let engine = home.path().join("ninfer");
        fs::write(&engine, "#!/bin/sh\nprintf '[%s]' \"$@\"\nexit 7\n").unwrap();
        fs::set_permissions(&engine, fs::Permissions::from_mode(0o755)).unwrap();
        let arguments = [&b"a b"[..], b"", b"\xff$HOME"].map(OsStr::from_bytes);
        let output = Command::new(&link).args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(7));
        assert_eq!(output.stdout, [b"[", subcommand.as_bytes(), b"][a b][][\xff$HOME]"].concat());
    }
}
