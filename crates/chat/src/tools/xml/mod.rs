//! Calls in Qwen's XML style: `<function=NAME>`, then `<parameter=KEY>`, a value and `</parameter>`
//! for each argument, then `</function>`.
//!
//! Models double these tags, leave them out, and drop the line breaks between them. Such a call is
//! still read wherever its meaning is certain.

mod tag;
mod used_keys;
mod value;

use super::arguments::{Arguments, CallProgress};
use crate::markup::{FUNCTION_OPEN, PARAMETER_OPEN};
use crate::schema::literal::is_space;
pub(super) use tag::bare;
use tag::{Tag, TagMatch};
use used_keys::XmlKeys;
use value::{OpenValue, ParameterTag, ValueEnd};

/// Reads what follows a tool's name. Offsets are into `text`.
#[derive(Clone, Debug)]
pub(super) struct XmlCallParser {
    pub(super) arguments: Arguments,
    text: String,
    /// Where something starts that may become a tag.
    tag_start: Option<usize>,
    /// That tag is a whole `<parameter=KEY>` inside a value. Its meaning depends on whether its
    /// line ends there, so it waits for the next character.
    tag_waits: bool,
    /// The argument that is being read.
    value: Option<OpenValue>,
    keys: XmlKeys,
    /// Where a `<tool_call>` starts that came before this call was closed.
    next_call: Option<usize>,
    /// Where a `<function=` starts that came before any argument. It is this call's own tag doubled
    /// if the same name follows, and otherwise begins the next call.
    second_function: Option<usize>,
}

impl XmlCallParser {
    pub(super) fn new(arguments: Arguments) -> Self {
        Self {
            arguments,
            text: String::new(),
            tag_start: None,
            tag_waits: false,
            value: None,
            keys: XmlKeys::default(),
            next_call: None,
            second_function: None,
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
        if !self.keys.has_used_tag(self.begun_tag(), more) {
            return false;
        }
        // The tag may only be quoted in a value, so a copy of the parser reads it to find out.
        let mut trial = self.clone();
        for character in String::from_utf8_lossy(&more.concat()).chars().chain(['\n']) {
            if !matches!(trial.push(character), CallProgress::Unfinished) {
                break;
            }
        }
        trial.keys.repeats > self.keys.repeats
    }

    /// Whether the bytes in `more` would end partway through the tag of such an argument.
    pub(super) fn nears_repeat(&self, more: &[&[u8]]) -> bool {
        self.keys.ends_in_used_prefix(self.begun_tag(), more)
    }

    fn begun_tag(&self) -> &str {
        self.tag_start.map_or("", |at| &self.text[at..])
    }

    /// Takes the next character.
    pub(super) fn push(&mut self, character: char) -> CallProgress {
        if std::mem::take(&mut self.tag_waits)
            && let Some(start) = self.tag_start.take()
        {
            // Within a value, this tag never ends or breaks the call.
            self.read_tag(Tag::ParameterOpen, start, matches!(character, '\r' | '\n'));
        }
        let at = self.text.len();
        self.text.push(character);
        if let Some(second_function) = self.second_function {
            return self.read_second_name(second_function);
        }
        if let Some(value) = &mut self.value
            && character != '\n'
        {
            value.push_char(character, &self.text);
        }
        let progress = match self.tag_start.take() {
            // Another tag may start here, so the unfinished one was only text.
            Some(_) if character == '<' => self.read_text(),
            Some(start) => match tag::classify(&self.text[start..]) {
                TagMatch::Whole(Tag::ParameterOpen) if character == '>' && self.value.is_some() => {
                    self.tag_start = Some(start);
                    self.tag_waits = true;
                    CallProgress::Unfinished
                }
                TagMatch::Whole(tag) => self.read_tag(tag, start, false),
                TagMatch::Partial => {
                    self.tag_start = Some(start);
                    CallProgress::Unfinished
                }
                TagMatch::None => self.read_text(),
            },
            None if character == '<' || is_space(character) => CallProgress::Unfinished,
            None => self.read_text(),
        };
        match (character, &mut self.value) {
            ('<', _) => self.tag_start = Some(at),
            // A line break is noted last, since it may have ended the tag that opened this value.
            ('\n', Some(value)) => value.push_char(character, &self.text),
            _ => {}
        }
        progress
    }

    /// Streams the part of an unfinished value that is certain.
    pub(super) fn stream_value(&mut self) {
        if let Some(value) = &self.value {
            value.stream(
                &self.text[..self.tag_start.unwrap_or(self.text.len())],
                &mut self.arguments,
            );
        }
    }

    /// The model has ended its turn, which stands for the last closing tags.
    pub(super) fn finish(&mut self) -> CallProgress {
        if self.tag_start.is_some() || self.second_function.is_some() {
            return CallProgress::Broken;
        }
        if let Some(value) = &self.value {
            let Some(end) = value.end_with_turn() else { return CallProgress::Broken };
            self.end_value(&end, None);
        }
        self.arguments.finish(0)
    }

    /// Text has come that is neither a tag nor white space. Only a value may hold that.
    fn read_text(&mut self) -> CallProgress {
        let Some(value) = &mut self.value else { return CallProgress::Broken };
        value.continue_as_text(&self.text);
        CallProgress::Unfinished
    }

    /// A whole tag has come, which starts `at` this offset.
    fn read_tag(&mut self, tag: Tag, at: usize, ends_line: bool) -> CallProgress {
        let key = (tag == Tag::ParameterOpen).then(|| self.key(at));
        let parameter = key.as_ref().map_or_else(ParameterTag::default, |key| {
            let is_argument = !key.is_empty() && self.arguments.owns(key);
            // A line break may stand for the `>` only after a key that is known.
            let has_key = is_argument || !key.is_empty() && self.text.ends_with('>');
            ParameterTag { has_key, is_argument, ends_line }
        });
        if let Some(value) = &mut self.value {
            let Some(end) = value.push_tag(tag, at, &self.text, parameter) else {
                return CallProgress::Unfinished;
            };
            self.end_value(&end, key.as_ref());
        } else if key.is_some() && !parameter.has_key {
            return CallProgress::Broken;
        }
        match tag {
            Tag::FunctionClose | Tag::CallClose => return self.arguments.finish(0),
            Tag::FunctionOpen if self.arguments.begun => return self.end_before_next_call(at),
            Tag::FunctionOpen => self.second_function = Some(at),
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
        CallProgress::Unfinished
    }

    /// Passes the open value on to the arguments. `next_key` is that of the argument which follows.
    fn end_value(&mut self, end: &ValueEnd, next_key: Option<&String>) {
        let Some(value) = self.value.take() else { return };
        let text = value.content(&self.text[..end.at]);
        // The same opening tag twice in a row is one argument, not an empty one and a repeat.
        let is_doubled = !end.is_closed && text.is_empty() && next_key == Some(&value.key);
        // `</KEY>` may be a misspelled `</parameter>`.
        let is_misclosed = !end.is_closed && text.ends_with(&format!("</{}>", value.key));
        if value.is_doubtful || is_misclosed {
            // The call is still read to its end, or a call that it quotes would be taken for real.
            self.arguments.mark_broken();
        } else if !is_doubled {
            self.arguments.add_text(&value.key, text);
        }
        self.next_call = end.next_call;
    }

    /// The key of the tag that starts `at` this offset and has just ended. It loses its spaces and
    /// quotes, unless the schema declares it with them.
    fn key(&self, at: usize) -> String {
        let written = &self.text[at + PARAMETER_OPEN.len()..self.text.len() - 1];
        let is_exact = bare(written) != written && self.arguments.declares(written);
        if is_exact { written } else { bare(written) }.into()
    }

    /// Compares the name after a second `<function=` with this call's own.
    fn read_second_name(&mut self, at: usize) -> CallProgress {
        let written = &self.text[at + FUNCTION_OPEN.len()..];
        if written.strip_suffix('>') == Some(self.arguments.name()) {
            self.second_function = None;
            self.next_call = None;
        } else if !self.arguments.name().starts_with(written) {
            return self.end_before_next_call(at);
        }
        CallProgress::Unfinished
    }

    /// `at` is where the next call's `<function=` starts.
    fn end_before_next_call(&mut self, at: usize) -> CallProgress {
        self.arguments.finish(self.text.len() - self.next_call.unwrap_or(at))
    }
}
