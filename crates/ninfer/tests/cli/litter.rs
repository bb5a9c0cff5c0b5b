//! What an interrupted or failed command leaves behind: nothing new, and nothing damaged.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::{Home, RunOutput, send_signal, words};

/// It takes many seconds.
const LONG_CONVERSION: &str = "convert synthetic:small --quantize q4 -o out.ninfer";

/// Every file's bytes, and every folder.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            all.extend(contents(&path));
        }
        all.insert(path.clone(), fs::read(path).ok());
    }
    all
}

#[track_caller]
fn assert_no_trace(home: &Home, action: impl FnOnce()) {
    let before = contents(home.0.path());
    action();
    let after = contents(home.0.path());
    assert!(after == before, "{:?} became {:?}", before.keys(), after.keys());
}

/// The program, in a shell that has run `setup`.
fn after_shell(home: &Home, setup: &str, line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup}; exec \"$@\""), "sh", env!("CARGO_BIN_EXE_ninfer")]);
    command.args(words(line)).current_dir(&home.0).stderr(Stdio::piped());
    command
}

fn wait_for_partial_file(home: &Home, child: &mut Child) {
    while !home.has("out.ninfer.partial") {
        assert!(child.try_wait().unwrap().is_none(), "it ended too soon");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Starts a command with `signal` at its default. The test harness may have been started with it
/// ignored, which its children would inherit.
fn spawn_with_default_signal(mut command: Command, signal: i32) -> Child {
    let restore_default = move || {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: `signal` may be called between fork and exec.
    unsafe { command.pre_exec(restore_default) }.spawn().unwrap()
}

#[test]
fn an_interrupted_conversion_dies_of_the_signal_and_leaves_the_old_file() {
    let home = Home::new();
    home.write("out.ninfer", "old");
    home.write("out.ninfer.other.partial", "another conversion's");
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        assert_no_trace(&home, || {
            let mut child =
                spawn_with_default_signal(home.command(&words(LONG_CONVERSION)), signal);
            wait_for_partial_file(&home, &mut child);
            // Only a model of over 32 GB would have such a part of its own.
            home.write("out.ninfer.part-0001.partial", "");
            send_signal(&child, signal);
            assert_eq!(child.wait().unwrap().signal(), Some(signal));
        });
    }
}

#[test]
fn a_conversion_under_nohup_outlives_a_hangup() {
    let home = Home::new();
    let mut child = after_shell(&home, "trap '' HUP", LONG_CONVERSION).spawn().unwrap();
    wait_for_partial_file(&home, &mut child);
    let written =
        || fs::metadata(home.0.path().join("out.ninfer.partial")).unwrap().modified().unwrap();
    send_signal(&child, libc::SIGHUP);
    // A conversion heeds a signal after each write, so it would not last for many more.
    for _ in 0..20 {
        let before = written();
        while written() == before {
            thread::sleep(Duration::from_millis(5));
        }
    }
    send_signal(&child, libc::SIGTERM);
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn interrupted_scoring_leaves_no_folder() {
    let home = Home::new();
    home.write("long.txt", "Some words to score. ".repeat(50_000));
    assert_no_trace(&home, || {
        let line = "perplexity TINY --backend cpu --threads 1 --text long.txt";
        let mut child = home.command(&words(line)).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().starts_with("scoring")));
        send_signal(&child, libc::SIGTERM);
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    });
}

#[test]
fn a_write_that_fails_midway_leaves_what_was_there() {
    let home = Home::new();
    home.write("out.ninfer", "old");
    home.write("share/man/man1/ninfer-chat.1", "old");
    home.write("words.txt", "Some words to score.");
    for (line, cause) in [
        ("convert TINY -o out.ninfer", "out.ninfer"),
        ("manual share", "cannot write share/"),
        ("manual new/share", "cannot write new/share/"),
        ("perplexity TINY --backend cpu --text words.txt", "report.json"),
    ] {
        assert_no_trace(&home, || {
            let outcome =
                RunOutput::from(after_shell(&home, "ulimit -f 1", line).output().unwrap());
            assert_eq!(outcome.status, Some(1), "{outcome:#?}");
            assert!(outcome.stderr.contains(cause), "{outcome:#?}");
        });
    }
}
