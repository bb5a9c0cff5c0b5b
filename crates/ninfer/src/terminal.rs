//! Stdout and stderr, made safe for text that a model or its files wrote.
//!
//! A terminal obeys control characters: they can hide or rewrite what is on the screen, set the
//! clipboard, or type at the next prompt. So it is shown their codes. Pipes and files get every byte.

use std::io::{self, IsTerminal, Stderr, Stdout, Write};

pub(crate) fn stdout() -> EscapingWriter<Stdout> {
    EscapingWriter::new(io::stdout())
}

pub(crate) fn stderr() -> EscapingWriter<Stderr> {
    EscapingWriter::new(io::stderr())
}

/// `text` with its control characters spelled out, other than tabs and line ends. The spelling is
/// JSON's, so that JSON keeps its meaning.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.replace("\r\n", "\n").chars() {
        if letter.is_control() && !matches!(letter, '\n' | '\t') {
            escaped += &format!("\\u{:04x}", u32::from(letter));
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// Each write must be whole characters, and the last must end a line.
pub(crate) struct EscapingWriter<W> {
    output: W,
    is_terminal: bool,
    /// A carriage return ended the last write, and the next may make a line end of it.
    held_return: bool,
}

impl<W: IsTerminal> EscapingWriter<W> {
    fn new(output: W) -> Self {
        Self { is_terminal: output.is_terminal(), output, held_return: false }
    }
}

impl<W: Write> Write for EscapingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_terminal {
            return self.output.write(bytes);
        }
        let mut text = String::from(if self.held_return { "\r" } else { "" });
        text += &String::from_utf8_lossy(bytes);
        self.held_return = text.ends_with('\r');
        self.output.write_all(escape(text.strip_suffix('\r').unwrap_or(&text)).as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tabs_and_line_ends_are_obeyed_wherever_the_text_is_cut() {
        let text = "é\t\x1b[2J\x07\0\x08\x7f\u{9b}a\r\nb\r\rc\n";
        let expected = "é\t\\u001b[2J\\u0007\\u0000\\u0008\\u007f\\u009ba\nb\\u000d\\u000dc\n";
        for (cut, _) in text.char_indices() {
            let mut sink =
                EscapingWriter { output: Vec::new(), is_terminal: true, held_return: false };
            write!(sink, "{}{}", &text[..cut], &text[cut..]).unwrap();
            assert_eq!(String::from_utf8(sink.output).unwrap(), expected, "cut at {cut}");
        }
    }
}
