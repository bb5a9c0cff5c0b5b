//! Calls in Qwen's XML style, in which models double tags, leave them out, and drop line breaks.

mod tag;
mod value;

use super::arguments::Arguments;
use super::{FUNCTION_OPEN, PARAMETER_OPEN, Parsed, is_space};
pub(super) use tag::bare;
use tag::{Match, Tag};
use value::{OpenValue, Outcome};

/// Reads what follows a tool's name. Offsets are into `text`.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) arguments: Arguments,
    text: String,
    /// Where something starts that may become a tag.
    tag: Option<usize>,
    value: Option<OpenValue>,
    /// Where a `<tool_call>` starts that came before this call was closed.
    next_call: Option<usize>,
    /// Where a `<function=` starts that may only repeat this call's own.
    echo: Option<usize>,
}

impl Call {
    pub(super) fn new(arguments: Arguments) -> Self {
        Self { arguments, text: String::new(), tag: None, value: None, next_call: None, echo: None }
    }

    /// What has followed the tool's name.
    pub(super) fn after_name(&self) -> &str {
        &self.text
    }

    pub(super) fn push(&mut self, letter: char) -> Parsed {
        let at = self.text.len();
        self.text.push(letter);
        if let Some(echo) = self.echo {
            return self.read_echo(echo);
        }
        if let Some(value) = &mut self.value
            && letter != '\n'
        {
            value.note(letter);
        }
        let parsed = match self.tag.take() {
            Some(_) if letter == '<' => self.read_text(),
            Some(start) => match tag::classify(&self.text[start..]) {
                Match::Whole(tag) => self.read_tag(tag, start),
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
            ('\n', Some(value)) => value.note(letter),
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
        if let Some(value) = self.value.take() {
            let Outcome::Ends { end, .. } = value.end_at_tail() else { return Parsed::Broken };
            self.arguments.add_text(&value.key, value.content(&self.text[..end]));
        }
        self.arguments.finish(0)
    }

    fn read_text(&mut self) -> Parsed {
        let Some(value) = &mut self.value else { return Parsed::Broken };
        value.go_on();
        Parsed::Unfinished
    }

    fn read_tag(&mut self, tag: Tag, at: usize) -> Parsed {
        let key = (tag == Tag::ParameterOpen).then(|| self.key(at));
        let is_argument = key.as_ref().is_some_and(|key| self.arguments.takes(key));
        if key
            .as_ref()
            .is_some_and(|key| key.is_empty() || !is_argument && !self.text.ends_with('>'))
        {
            return self.read_text();
        }
        if let Some(value) = &mut self.value {
            match value.tag(tag, at, &self.text, is_argument) {
                Outcome::Continues => return Parsed::Unfinished,
                Outcome::Ambiguous => return Parsed::Broken,
                Outcome::Ends { end, is_closed, next_call } => {
                    let text = value.content(&self.text[..end]);
                    let is_doubled =
                        !is_closed && text.is_empty() && key.as_ref() == Some(&value.key);
                    if !is_doubled {
                        self.arguments.add_text(&value.key, text);
                    }
                    self.next_call = next_call;
                    self.value = None;
                }
            }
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
                self.value = key.map(|key| OpenValue::new(key, start, &self.arguments));
                self.arguments.begun = true;
                self.next_call = None;
            }
        }
        Parsed::Unfinished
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
