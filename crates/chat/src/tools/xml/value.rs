//! Finds where an argument's value ends.
//!
//! Nothing is escaped in this style, so a value may hold any tag. A tag ends it only if what follows
//! is the markup that would follow a value. `grammar/xml.rs` states the same rules.

use super::tag::Tag;
use crate::tools::arguments::Arguments;
use crate::tools::is_space;
use crate::tools::literal::Quotes;
use crate::tools::typing::Kinds;

/// How much of a value is looked at to tell whether it is a string. If that does not tell, it is
/// shown when it ends.
const TELLING_BYTES: usize = 40;

/// An argument that has begun. Offsets are into the call's text.
#[derive(Clone, Debug)]
pub(super) struct OpenValue {
    pub(super) key: String,
    start: usize,
    /// It has a line break, so only a tag that starts a line stands in for `</parameter>`.
    has_lines: bool,
    tail: Option<Tail>,
    quotation: Quotation,
    /// It holds a line that starts with `</parameter>`, which may have been meant as its end.
    has_stray_close: bool,
    syntax: Syntax,
    kinds: Kinds,
    /// It may be a string that its schema does not list.
    is_text: bool,
    may_show: bool,
}

/// Tags that end the value if the right one comes next, and otherwise belong to it.
#[derive(Clone, Copy, Debug)]
struct Tail {
    at: usize,
    first: Tag,
    starts_line: bool,
    /// Where a `<tool_call>` among them starts.
    next_call: Option<usize>,
}

/// A value may quote a call, from a line that starts with `<function=` up to `</function>`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Quotation {
    Never,
    Inside,
    After,
}

/// Tags within the strings of an array or object are text.
#[derive(Clone, Debug)]
enum Syntax {
    Unknown,
    Text,
    Literal(Quotes),
}

/// What a tag does to a value.
pub(super) enum Outcome {
    Continues,
    /// The value ends at `end`, and the tag is the call's. It may belong to the `next_call`.
    Ends {
        end: usize,
        is_closed: bool,
        next_call: Option<usize>,
    },
    /// It may end here or at an earlier tag.
    Ambiguous,
}

impl OpenValue {
    pub(super) fn new(key: String, start: usize, arguments: &Arguments) -> Self {
        let expected = arguments.expected(&key);
        let kinds = expected.kinds();
        Self {
            start,
            has_lines: false,
            tail: None,
            quotation: Quotation::Never,
            has_stray_close: false,
            syntax: if kinds.has_containers() { Syntax::Unknown } else { Syntax::Text },
            is_text: expected.admits_free_text(),
            may_show: arguments.may_show(&key),
            kinds,
            key,
        }
    }

    /// Takes each letter, whether or not it is part of a tag.
    pub(super) fn note(&mut self, letter: char) {
        self.has_lines |= letter == '\n';
        match &mut self.syntax {
            Syntax::Unknown if is_space(letter) => {}
            Syntax::Unknown if "[{(".contains(letter) => {
                self.syntax = Syntax::Literal(Quotes::default());
            }
            Syntax::Unknown => self.syntax = Syntax::Text,
            // No string of JSON spans lines, so a stray quote hides tags only up to here.
            Syntax::Literal(quotes) if letter == '\n' => *quotes = Quotes::default(),
            Syntax::Literal(quotes) => quotes.push(letter),
            Syntax::Text => {}
        }
    }

    /// Something has come that is no tag or white space, so the tags before it are text too.
    pub(super) fn go_on(&mut self) {
        if let Some(tail) = self.tail.take() {
            self.has_stray_close |= tail.first == Tag::ParameterClose && tail.starts_line;
        }
    }

    /// Takes a tag that starts `at` this offset. `is_argument` says that it opens one of the tool's.
    pub(super) fn tag(&mut self, tag: Tag, at: usize, text: &str, is_argument: bool) -> Outcome {
        if self.quotation == Quotation::Inside {
            if tag == Tag::FunctionClose {
                self.quotation = Quotation::After;
            }
            return Outcome::Continues;
        }
        let is_quoted = matches!(&self.syntax, Syntax::Literal(quotes) if quotes.open.is_some());
        if is_quoted && tag != Tag::ParameterClose {
            self.go_on();
            return Outcome::Continues;
        }
        let starts_line = text[..at].ends_with('\n') && at > self.start;
        let is_block = text[self.start..].starts_with(['\r', '\n']);
        if let Some(tail) = &mut self.tail {
            match (tail.first, tag) {
                // A well-formed string may end in the letters of its own closing tag.
                (Tag::ParameterClose, Tag::ParameterClose)
                    if self.is_text && is_block && starts_line && !tail.starts_line => {}
                (first, _) if first == tag => return Outcome::Continues,
                (Tag::ParameterClose, _)
                | (Tag::FunctionClose, Tag::CallClose)
                | (_, Tag::FunctionOpen) => return self.end_at_tail(),
                (_, Tag::CallOpen) => {
                    tail.next_call.get_or_insert(at);
                    return Outcome::Continues;
                }
                _ => {}
            }
        }
        self.go_on();
        let may_close = self.quotation == Quotation::Never && (starts_line || !self.has_lines);
        let tail = Some(Tail { at, first: tag, starts_line, next_call: None });
        match tag {
            Tag::ParameterClose => self.tail = tail,
            Tag::FunctionClose | Tag::CallClose if may_close => self.tail = tail,
            Tag::ParameterOpen if may_close && is_argument => {
                self.tail = tail;
                return self.end_at_tail();
            }
            Tag::FunctionOpen if starts_line => self.quotation = Quotation::Inside,
            _ => {}
        }
        Outcome::Continues
    }

    /// Ends the value before the tags that have just come, if any have.
    pub(super) fn end_at_tail(&self) -> Outcome {
        let Some(Tail { at, first, next_call, .. }) = self.tail else { return Outcome::Continues };
        let is_closed = first == Tag::ParameterClose;
        if self.has_stray_close && !is_closed {
            return Outcome::Ambiguous;
        }
        Outcome::Ends { end: at, is_closed, next_call }
    }

    /// The value in `text`, which ends with it. The line break at each end belongs to the tag.
    pub(super) fn content<'a>(&self, text: &'a str) -> &'a str {
        let raw = &text[self.start..];
        let line_break = if raw.starts_with("\r\n") { "\r\n" } else { "\n" };
        let value = raw.strip_prefix(line_break).unwrap_or(raw);
        value.strip_suffix(line_break).or(value.strip_suffix('\n')).unwrap_or(value)
    }

    /// Shows as much of `text` as is sure to be the beginning of a string.
    pub(super) fn show(&self, text: &str, arguments: &mut Arguments) {
        let text = &text[..self.tail.map_or(text.len(), |tail| tail.at)];
        let sure = self.content(text);
        let sure = sure.strip_suffix('\r').unwrap_or(sure);
        let is_string =
            || !self.kinds.may_be_literal(&sure[..sure.floor_char_boundary(TELLING_BYTES)]);
        let shown = arguments.shown();
        if self.is_text && self.may_show && sure.len() > shown && (shown > 0 || is_string()) {
            arguments.extend(&self.key, &sure[shown..]);
        }
    }
}
