//! Calls in Qwen's XML style, in which models double tags, leave them out, and drop line breaks.

mod keys;
mod tag;
mod value;

use super::arguments::Arguments;
use super::{FUNCTION_OPEN, PARAMETER_OPEN, Parsed, is_space};
use keys::Keys;
pub(super) use tag::bare;
use tag::{Match, Tag};
use value::{End, OpenValue, Opener};

/// Reads what follows a tool's name. Offsets are into `text`.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) arguments: Arguments,
    text: String,
    /// Where something starts that may become a tag.
    tag: Option<usize>,
    /// That is a whole `<parameter=KEY>`, whose meaning depends on whether its line ends there.
    tag_waits: bool,
    value: Option<OpenValue>,
    keys: Keys,
    /// Where a `<tool_call>` starts that came before this call was closed.
    next_call: Option<usize>,
    /// Where a `<function=` starts that may only repeat this call's own.
    echo: Option<usize>,
}

impl Call {
    pub(super) fn new(arguments: Arguments) -> Self {
        Self {
            arguments,
            text: String::new(),
            tag: None,
            tag_waits: false,
            value: None,
            keys: Keys::default(),
            next_call: None,
            echo: None,
        }
    }

    /// What has followed the tool's name.
    pub(super) fn after_name(&self) -> &str {
        &self.text
    }

    /// The JSON that is being written as a value, and where it starts.
    pub(super) fn open_json(&self) -> Option<(usize, &str)> {
        let value = self.value.as_ref().filter(|value| value.is_json())?;
        Some((value.start, &self.text[value.start..]))
    }

    /// Whether the bytes in `more` would open an argument that the call already has.
    pub(super) fn repeats(&self, more: &[&[u8]]) -> bool {
        if !self.keys.are_in(self.begun_tag(), more) {
            return false;
        }
        // The tag may only be quoted, which takes reading it to tell.
        let mut trial = self.clone();
        for letter in String::from_utf8_lossy(&more.concat()).chars().chain(['\n']) {
            if !matches!(trial.push(letter), Parsed::Unfinished) {
                break;
            }
        }
        trial.keys.repeats > self.keys.repeats
    }

    /// Whether they would end in the beginning of such an argument's tag.
    pub(super) fn nears_repeat(&self, more: &[&[u8]]) -> bool {
        self.keys.begin_in(self.begun_tag(), more)
    }

    fn begun_tag(&self) -> &str {
        self.tag.map_or("", |at| &self.text[at..])
    }

    pub(super) fn push(&mut self, letter: char) -> Parsed {
        if std::mem::take(&mut self.tag_waits)
            && let Some(start) = self.tag.take()
        {
            // Within a value, this tag never ends or breaks the call.
            self.read_tag(Tag::ParameterOpen, start, matches!(letter, '\r' | '\n'));
        }
        let at = self.text.len();
        self.text.push(letter);
        if let Some(echo) = self.echo {
            return self.read_echo(echo);
        }
        if let Some(value) = &mut self.value
            && letter != '\n'
        {
            value.note(letter, &self.text);
        }
        let parsed = match self.tag.take() {
            Some(_) if letter == '<' => self.read_text(),
            Some(start) => match tag::classify(&self.text[start..]) {
                Match::Whole(Tag::ParameterOpen) if letter == '>' && self.value.is_some() => {
                    (self.tag, self.tag_waits) = (Some(start), true);
                    Parsed::Unfinished
                }
                Match::Whole(tag) => self.read_tag(tag, start, false),
                Match::Partial => {
                    self.tag = Some(start);
                    Parsed::Unfinished
                }
                Match::None => self.read_text(),
            },
            None if letter == '<' || is_space(letter) => Parsed::Unfinished,
            None => self.read_text(),
        };
        match (letter, &mut self.value) {
            ('<', _) => self.tag = Some(at),
            // Noted last, since it may have ended the tag that opened this value.
            ('\n', Some(value)) => value.note(letter, &self.text),
            _ => {}
        }
        parsed
    }

    /// Passes on what is sure of an unfinished value.
    pub(super) fn show(&mut self) {
        if let Some(value) = &self.value {
            value.show(&self.text[..self.tag.unwrap_or(self.text.len())], &mut self.arguments);
        }
    }

    /// The model has ended its turn, which stands for the last closing tags.
    pub(super) fn finish(&mut self) -> Parsed {
        if self.tag.is_some() || self.echo.is_some() {
            return Parsed::Broken;
        }
        if let Some(value) = &self.value {
            let Some(end) = value.end_with_turn() else { return Parsed::Broken };
            self.end_value(&end, None);
        }
        self.arguments.finish(0)
    }

    fn read_text(&mut self) -> Parsed {
        let Some(value) = &mut self.value else { return Parsed::Broken };
        value.go_on(&self.text);
        Parsed::Unfinished
    }

    fn read_tag(&mut self, tag: Tag, at: usize, ends_line: bool) -> Parsed {
        let key = (tag == Tag::ParameterOpen).then(|| self.key(at));
        let opener = key.as_ref().map_or_else(Opener::default, |key| {
            let is_argument = !key.is_empty() && self.arguments.owns(key);
            // A line break may stand for the `>` only after a key that is known.
            let has_key = is_argument || !key.is_empty() && self.text.ends_with('>');
            Opener { has_key, is_argument, ends_line }
        });
        if let Some(value) = &mut self.value {
            let Some(end) = value.tag(tag, at, &self.text, opener) else {
                return Parsed::Unfinished;
            };
            self.end_value(&end, key.as_ref());
        } else if key.is_some() && !opener.has_key {
            return Parsed::Broken;
        }
        match tag {
            Tag::FunctionClose | Tag::CallClose => return self.arguments.finish(0),
            Tag::FunctionOpen if self.arguments.begun => return self.end_before_next_call(at),
            Tag::FunctionOpen => self.echo = Some(at),
            Tag::CallOpen => self.next_call = self.next_call.or(Some(at)),
            Tag::ParameterClose => {}
            Tag::ParameterOpen => {
                // A line break that stands for the `>` is also the one before the value.
                let start = self.text.len() - usize::from(self.text.ends_with('\n'));
                let key = key.unwrap_or_default();
                self.keys.add(&key);
                self.value = Some(OpenValue::new(key, start, &self.arguments));
                self.arguments.begun = true;
                self.next_call = None;
            }
        }
        Parsed::Unfinished
    }

    /// `next_key` is that of the argument which follows.
    fn end_value(&mut self, end: &End, next_key: Option<&String>) {
        let Some(value) = self.value.take() else { return };
        let text = value.content(&self.text[..end.at]);
        let is_doubled = !end.is_closed && text.is_empty() && next_key == Some(&value.key);
        // `</KEY>` may be a misspelled `</parameter>`.
        let is_misclosed = !end.is_closed && text.ends_with(&format!("</{}>", value.key));
        if value.is_doubtful || is_misclosed {
            // The call is still read to its end, or a call that it quotes would be taken for real.
            self.arguments.distrust();
        } else if !is_doubled {
            self.arguments.add_text(&value.key, text);
        }
        self.next_call = end.next_call;
    }

    /// The key of the tag that starts `at` this offset and has just ended.
    fn key(&self, at: usize) -> String {
        let written = &self.text[at + PARAMETER_OPEN.len()..self.text.len() - 1];
        let is_exact = bare(written) != written && self.arguments.declares(written);
        if is_exact { written } else { bare(written) }.into()
    }

    fn read_echo(&mut self, at: usize) -> Parsed {
        let written = &self.text[at + FUNCTION_OPEN.len()..];
        if written.strip_suffix('>') == Some(self.arguments.name()) {
            self.echo = None;
            self.next_call = None;
        } else if !self.arguments.name().starts_with(written) {
            return self.end_before_next_call(at);
        }
        Parsed::Unfinished
    }

    /// `at` is where the next call's `<function=` starts.
    fn end_before_next_call(&mut self, at: usize) -> Parsed {
        self.arguments.finish(self.text.len() - self.next_call.unwrap_or(at))
    }
}
