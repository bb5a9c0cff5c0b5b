//! Finds where an argument's value ends.
//!
//! Nothing is escaped in this style, so a value may hold any tag. It ends at a run of tags that leads
//! to the next argument or to the end of the call. That run may be careless only if the value holds
//! no tag before it: once it does, a careless ending cannot be told from more of the same markup.
//! `grammar/xml.rs` states the same rules.

use super::tag::Tag;
use crate::tools::arguments::Arguments;
use crate::tools::literal::Quotes;
use crate::tools::schema::Kind;
use crate::tools::typing::Kinds;
use crate::tools::{CALL_CLOSE, CALL_OPEN, FUNCTION_CLOSE, PARAMETER_CLOSE, PARAMETER_OPEN};

/// How much of a value is looked at to tell whether it is a string. If that does not tell, it is
/// shown when it ends.
const TELLING_BYTES: usize = 40;
/// How a `parameter` element begins, in a call or in any other XML.
const ELEMENT: &str = "<parameter";
const MARKUP: [&str; 6] =
    [ELEMENT, "<function", CALL_OPEN, PARAMETER_CLOSE, FUNCTION_CLOSE, CALL_CLOSE];

/// An argument that has begun. Offsets are into the call's text.
#[derive(Clone, Debug)]
pub(super) struct OpenValue {
    pub(super) key: String,
    pub(super) start: usize,
    has_lines: bool,
    /// Where its first tag starts.
    markup: Option<usize>,
    /// Where its first `parameter` element starts.
    element: Option<usize>,
    /// How many elements are open in an argument that it quotes, that one included.
    quoted: usize,
    run: Option<Run>,
    /// It has gone on past a `</parameter>` line that closed nothing, and may have been its end.
    pub(super) is_doubtful: bool,
    /// The strings of an array or object.
    strings: Option<Quotes>,
    kinds: Kinds,
    /// It may be a string that its schema does not list.
    is_text: bool,
    may_show: bool,
}

/// Tags with only white space between them, which end the value if they lead on to the right one.
#[derive(Clone, Copy, Debug)]
struct Run {
    at: usize,
    first: Tag,
    last: Tag,
    length: usize,
    starts_line: bool,
    /// It is laid out as a call's tags are, and not as a mention of them within a line.
    stands_apart: bool,
    /// Where a `<tool_call>` among them starts.
    next_call: Option<usize>,
}

/// What is known of a `<parameter=KEY>`.
#[derive(Clone, Copy, Default)]
pub(super) struct Opener {
    pub(super) has_key: bool,
    /// The key is one of the tool's own.
    pub(super) is_argument: bool,
    pub(super) ends_line: bool,
}

/// Where a value ends.
pub(super) struct End {
    pub(super) at: usize,
    pub(super) is_closed: bool,
    /// Where the next call's `<tool_call>` starts, if it has come.
    pub(super) next_call: Option<usize>,
}

impl OpenValue {
    pub(super) fn new(key: String, start: usize, arguments: &Arguments) -> Self {
        let expected = arguments.expected(&key);
        let kinds = expected.kinds();
        Self {
            start,
            has_lines: false,
            markup: None,
            element: None,
            quoted: 0,
            run: None,
            is_doubtful: false,
            strings: kinds.has_containers().then(Quotes::default),
            is_text: expected.admits_free_text(),
            may_show: arguments.may_show(&key),
            kinds,
            key,
        }
    }

    /// Whether a grammar has it written as JSON.
    pub(super) fn is_json(&self) -> bool {
        self.kinds.has_containers() && !self.is_text
    }

    /// Takes each letter, whether or not it is part of a tag. `text` ends with it.
    pub(super) fn note(&mut self, letter: char, text: &str) {
        self.has_lines |= letter == '\n';
        self.strings.iter_mut().for_each(|strings| strings.push(letter));
        let start_of = |tag: &str| text.ends_with(tag).then(|| text.len() - tag.len());
        self.markup = self.markup.or_else(|| MARKUP.into_iter().find_map(start_of));
        self.element = self.element.or_else(|| start_of(ELEMENT));
        if self.quoted > 0 && (text.ends_with(PARAMETER_OPEN) || text.ends_with("<parameter ")) {
            self.quoted += 1;
        }
    }

    /// Something has come that does not lead to an end, so the tags before it are text too.
    pub(super) fn go_on(&mut self, text: &str) {
        let Some(run) = self.run.take() else { return };
        let closes_nothing = self.element.is_none_or(|element| element > run.at);
        if run.first == Tag::ParameterClose && run.starts_line && closes_nothing {
            let after = text[run.at + PARAMETER_CLOSE.len()..].trim_start_matches([' ', '\t']);
            self.is_doubtful |= after.starts_with(['\r', '\n', '<']);
        }
    }

    /// Takes a tag that starts `at` this offset. If that ends the value, the tag is the call's.
    pub(super) fn tag(&mut self, tag: Tag, at: usize, text: &str, opener: Opener) -> Option<End> {
        if self.quoted > 0 {
            self.quoted -= usize::from(tag == Tag::ParameterClose);
            return None;
        }
        let starts_line = text[..at].ends_with('\n') && at > self.start;
        // A value that starts on its tag's line has no layout to go by.
        let is_inline = !text[self.start..].starts_with(['\r', '\n'])
            && self.strings.as_ref().is_none_or(|strings| strings.open.is_none());
        let stands_apart = starts_line || opener.ends_line || is_inline;
        if let Some(mut run) = self.run {
            run.stands_apart |= stands_apart;
            let is_exact = run.starts_line || is_inline || !self.kinds.has(Kind::String);
            let is_plain = self.is_plain_before(run.at);
            // Whether the tag ends the value, if it belongs to the run at all.
            let ends = match (run.last, tag) {
                (Tag::FunctionClose, Tag::CallClose) => Some(run.stands_apart),
                _ if !is_plain && !starts_line => None,
                (Tag::ParameterClose, Tag::ParameterOpen) => {
                    let is_next = opener.is_argument || is_exact && opener.has_key;
                    (is_next && run.stands_apart).then_some(true)
                }
                (Tag::ParameterClose, Tag::FunctionClose) => Some(false),
                _ if !is_plain => None,
                // A well-formed string may end in the letters of its own closing tag.
                (Tag::ParameterClose, Tag::ParameterClose) => {
                    let is_next_line = || text[run.at..at].matches('\n').count() <= 1;
                    (run.length == 1 && is_next_line() && (is_exact || !starts_line))
                        .then_some(false)
                }
                (_, Tag::ParameterOpen | Tag::ParameterClose) => None,
                (_, Tag::CallClose) => Some(run.stands_apart && run.first != Tag::CallClose),
                (_, Tag::FunctionClose | Tag::CallOpen) => Some(false),
                (_, Tag::FunctionOpen) => {
                    let is_closed = run.first == Tag::ParameterClose && is_exact;
                    (run.stands_apart && (is_closed || run.next_call.is_some())).then_some(true)
                }
            };
            if let Some(ends) = ends {
                let next_call = run.next_call.or((tag == Tag::CallOpen).then_some(at));
                self.run = Some(Run { last: tag, length: run.length + 1, next_call, ..run });
                return ends.then(|| run.end());
            }
            self.go_on(text);
        }
        let is_plain = self.is_plain_before(at);
        let may_stay_open = is_plain && (starts_line || is_inline && !self.has_lines);
        let run = Run {
            at,
            first: tag,
            last: tag,
            length: 1,
            starts_line,
            stands_apart,
            next_call: None,
        };
        match tag {
            Tag::ParameterClose if is_plain || starts_line => self.run = Some(run),
            Tag::FunctionClose | Tag::CallClose if may_stay_open => self.run = Some(run),
            Tag::ParameterOpen if may_stay_open && opener.is_argument => return Some(run.end()),
            Tag::ParameterOpen if stands_apart && text.ends_with('>') => self.quoted = 1,
            _ => {}
        }
        None
    }

    fn is_plain_before(&self, at: usize) -> bool {
        self.markup.is_none_or(|markup| markup >= at)
    }

    /// Where the value ends if the turn ends here.
    pub(super) fn end_with_turn(&self) -> Option<End> {
        self.run.filter(|run| self.is_plain_before(run.at)).map(Run::end)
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
        let text = &text[..self.run.map_or(text.len(), |run| run.at)];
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

impl Run {
    fn end(self) -> End {
        End { at: self.at, is_closed: self.first == Tag::ParameterClose, next_call: self.next_call }
    }
}
