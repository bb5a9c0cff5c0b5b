//! Control characters from a model or its files, on a terminal and in a pipe.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::Stdio;
use std::ptr::null_mut;

use serde_json::Value;

use crate::{Home, checkpoint, words};

/// Sets the window's title, goes back over the line, and begins a sequence in the 8-bit form.
const RAW: &str = "\x1b]0;title\x07\r\u{9b}";
const FLAGS: &str = "--backend cpu --threads 1 --greedy --max-new 60";

/// The side that a terminal's window reads, and the side that programs write.
fn pseudo_terminal() -> (File, File) {
    let mut window = 0;
    let mut program = 0;
    // SAFETY: the name and the settings may be null, and on success both descriptors are ours alone.
    unsafe {
        assert_eq!(libc::openpty(&mut window, &mut program, null_mut(), null_mut(), null_mut()), 0);
        (File::from_raw_fd(window), File::from_raw_fd(program))
    }
}

/// All that a command puts on a terminal, where a file of one turn is its input.
fn shown(home: &Home, line: &str) -> String {
    home.write("turn", "Mira found\n");
    let turn = File::open(home.0.path().join("turn")).unwrap();
    let (mut window, program) = pseudo_terminal();
    let mut command = home.command(&words(line));
    command.stdin(turn).stdout(program.try_clone().unwrap()).stderr(program).env("TERM", "xterm");
    let mut child = command.spawn().unwrap();
    drop(command);
    let mut bytes = Vec::new();
    // Linux ends the reading with an error.
    let _ = window.read_to_end(&mut bytes);
    child.wait().unwrap();
    String::from_utf8(bytes).unwrap()
}

/// The progress bar has escapes of its own, so this looks for the model's.
#[track_caller]
fn assert_spelled_out(shown: &str) {
    assert!(shown.contains("]0;title"), "{shown:?}");
    for raw in ["\x1b]", "\x07", "\u{9b}", "\r\\u009b"] {
        assert!(!shown.contains(raw), "{shown:?}");
    }
}

/// A model whose full stop is spelled as [`RAW`].
fn respelled() -> Home {
    let home = Home::new();
    home.copy_checkpoint("qwen3");
    let mut tokenizer: Value = serde_json::from_slice(&home.read("model/tokenizer.json")).unwrap();
    let model = &mut tokenizer["model"];
    model["merges"].as_array_mut().unwrap().retain(|merge| !merge.to_string().contains('.'));
    let id = model["vocab"].as_object_mut().unwrap().remove(".").unwrap();
    // The same bytes, in the byte-level alphabet.
    model["vocab"]["\u{11b}]0;title\u{107}\u{10d}\u{c2}\u{13d}"] = id;
    home.write("model/tokenizer.json", tokenizer.to_string());
    home
}

#[test]
fn a_reply_is_spelled_out_on_a_terminal_and_untouched_in_a_pipe() {
    let home = respelled();
    assert_spelled_out(&shown(&home, &format!("model {FLAGS}")));
    assert_spelled_out(&shown(&home, &format!("chat model {FLAGS}")));
    let piped = home.feed(&words(&format!("model {FLAGS}")), "Mira found").succeeded();
    assert!(piped.stdout.contains(RAW), "{piped:#?}");

    home.write("model/chat_template.jinja", "{{ messages[0].content }}<think>");
    assert_spelled_out(&shown(&home, &format!("model {FLAGS}")));
}

#[test]
fn errors_names_and_logs_are_spelled_out() {
    let home = Home::new();
    home.copy_checkpoint("qwen3");
    home.write("raises.jinja", format!("{{{{ raise_exception('{}') }}}}", RAW.replace('\r', "")));
    home.write(&format!("{RAW}.gguf"), fs::read(checkpoint("../gguf/qwen3.gguf")).unwrap());
    for line in [
        format!("model --chat-template raises.jinja {FLAGS}"),
        format!("convert model -o {RAW}.ninfer"),
        format!("convert model -o {RAW}.ninfer --log-format json"),
        format!("inspect {RAW}.gguf"),
        format!("perplexity model --backend cpu --text turn --output {RAW}"),
        format!("serve absent{RAW}.gguf --backend cpu --port 0"),
    ] {
        assert_spelled_out(&shown(&home, &line));
    }
}

#[test]
fn a_terminal_is_not_waited_on_for_a_prompt() {
    let home = Home::new();
    let (_window, keyboard) = pseudo_terminal();
    let mut command = home.command(&words("TINY --prompt hi --backend cpu --max-new 1"));
    assert!(command.stdin(keyboard).stdout(Stdio::null()).output().unwrap().status.success());
}
