//! Where one request's prompt comes from.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::{Home, RunOutput, words};

/// A template that refuses every conversation by quoting it.
const QUOTING: &str =
    "{{ raise_exception('<' ~ messages | map(attribute='content') | join('|') | tojson ~ '>') }}";

fn home() -> Home {
    let home = Home::new();
    home.write("quoting.jinja", QUOTING);
    home
}

fn line(flags: &str) -> String {
    format!("TINY --backend cpu --chat-template quoting.jinja {flags}").trim_end().into()
}

fn command(home: &Home, flags: &str) -> Command {
    home.command(&words(&line(flags)))
}

/// Asserts the turns that the template was given, which are parted by `|`.
#[track_caller]
fn assert_turns(outcome: impl Into<RunOutput>, turns: &str) {
    outcome.into().refused(&format!("<{turns:?}>"));
}

#[test]
fn piped_text_the_file_and_the_flag_join_in_that_order() {
    let home = home();
    home.write("file.txt", "filed\n");
    for (flags, piped, turns) in [
        ("", "piped\n", "piped"),
        ("--prompt asked", "", "asked"),
        ("--prompt asked", "  one\n\ntwo\n", "  one\n\ntwo\n\nasked"),
        ("--prompt-file file.txt", "", "filed"),
        ("--prompt asked --prompt-file file.txt", "piped", "piped\n\nfiled\n\nasked"),
        ("--system brief --prompt-file -", "piped", "brief|piped"),
        ("--prompt asked --no-stdin", "piped", "asked"),
    ] {
        assert_turns(home.feed(&words(&line(flags)), piped), turns);
    }
}

#[test]
fn text_is_the_same_however_it_was_saved() {
    let home = home();
    let saved = "\u{feff}one\r\ntwo\r\n";
    home.write("file.txt", saved);
    assert_turns(home.run(&line("--prompt-file file.txt")), "one\ntwo");
    assert_turns(home.feed(&words(&line("")), saved), "one\ntwo");
}

#[test]
fn input_that_is_no_prompt_is_refused_by_cause() {
    let home = home();
    for (bytes, cause) in [
        (&b"\xff\xfeh\0i\0"[..], "save it as UTF-8"),
        (b"h\0i\0", "as UTF-16 does"),
        (&vec![b'a'; (16 << 20) + 1], "over the limit of 16 MiB"),
        (b"\n", "is empty"),
    ] {
        home.write("file.txt", bytes);
        home.run(&line("--prompt-file file.txt")).refused(cause);
    }
    home.feed(&words(&line("--prompt asked")), "h\0i\0").refused("stdin has a NUL byte");
    home.run(&line("")).refused("there is no prompt");
    home.run(&line("--messages a --system b")).refused("cannot be used with");
}

#[test]
fn the_null_device_adds_nothing_and_a_redirected_file_is_read_once() {
    let home = home();
    assert_turns(command(&home, "--prompt asked").stdin(Stdio::null()).output().unwrap(), "asked");
    home.write("file.txt", "filed");
    let own_name = if cfg!(unix) { "--prompt-file /dev/stdin" } else { "--prompt-file -" };
    for flags in ["", own_name] {
        let file = File::open(home.0.path().join("file.txt")).unwrap();
        assert_turns(command(&home, flags).stdin(file).output().unwrap(), "filed");
    }
}

#[test]
fn a_silent_pipe_is_waited_for_aloud() {
    let home = home();
    let mut child = command(&home, "--prompt asked").spawn().unwrap();
    let mut notice = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut notice).unwrap();
    assert!(notice.contains("waiting for text on stdin"), "{notice}");
    child.stdin.take().unwrap().write_all(b"late").unwrap();
    assert_turns(child.wait_with_output().unwrap(), "late\n\nasked");
}

#[test]
fn messages_come_from_a_pipe_and_never_hide_one() {
    let home = home();
    let json = r#"[{"role": "user", "content": "sent"}]"#;
    let own_name = if cfg!(unix) { "--messages /dev/stdin" } else { "--messages -" };
    for flags in ["--messages -", own_name] {
        let outcome = home.feed(&words(&line(flags)), json);
        assert!(outcome.said("warning: ").is_empty(), "{outcome:#?}");
        assert_turns(outcome, "sent");
    }
    home.write("sent.json", json);
    let outcome = home.feed(&words(&line("--messages sent.json")), "piped");
    assert_eq!(outcome.said("warning: stdin is not read").len(), 1, "{outcome:#?}");
    assert_turns(outcome, "sent");
}
