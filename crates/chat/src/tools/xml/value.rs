//! Finds where an argument's value ends.
//!
//! Nothing is escaped in this style, so a value may hold any tag. It ends at a *run*: tags with
//! only white space between them, which lead to the next argument or to the end of the call.
//!
//! - A run is *exact* if its tags are laid out as the template shows them, each starting a line.
//! - It is *careless* if tags are doubled or missing, or lack their line breaks. That counts only
//!   if the value is *plain*, with no tag before the run. In a value with markup, a careless ending
//!   cannot be told from more of the same.
//! - A value may *quote* a whole argument, from `<parameter=KEY>` to the matching `</parameter>`.
//!   Nothing in there ends it.
//!
//! `docs/tools.md` lists the endings for users, and `grammar/xml.rs` states them as a grammar. The
//! three must agree.

use super::tag::Tag;
use crate::markup::{CALL_CLOSE, CALL_OPEN, FUNCTION_CLOSE, PARAMETER_CLOSE, PARAMETER_OPEN};
use crate::schema::literal::QuoteTracker;
use crate::schema::types::JsonType;
use crate::tools::arguments::Arguments;
use crate::tools::typing::JsonTypes;

/// How much of a value is looked at to tell whether it is a string. If that is not enough to tell,
/// the value is not streamed.
const SNIFFED_BYTES: usize = 40;
/// How a `parameter` element begins, in a call or in any other XML.
const ELEMENT: &str = "<parameter";
/// A value that holds any of these is not plain.
const MARKUP: [&str; 6] =
    [ELEMENT, "<function", CALL_OPEN, PARAMETER_CLOSE, FUNCTION_CLOSE, CALL_CLOSE];

/// An argument that has begun. Offsets are into the call's text.
#[derive(Clone, Debug)]
pub(super) struct OpenValue {
    pub(super) key: String,
    pub(super) start: usize,
    /// It holds a line break.
    has_lines: bool,
    /// Where its first tag starts.
    markup: Option<usize>,
    /// Where its first `parameter` element starts.
    element: Option<usize>,
    /// How many `parameter` elements are open in an argument that it quotes, that argument
    /// included.
    quote_depth: usize,
    /// The tags that it ends in so far.
    run: Option<TagRun>,
    /// It has gone on past a `</parameter>` line that closed nothing, and may have been its end.
    pub(super) is_doubtful: bool,
    /// If it may be an array or object: whether one of the strings within is open.
    strings: Option<QuoteTracker>,
    /// The types that its schema allows.
    types: JsonTypes,
    /// It may be a string that its schema does not list.
    is_text: bool,
    /// The call is in a state in which this value may be streamed.
    may_stream: bool,
}

/// Tags with only white space between them, which end the value if they lead on to the right one.
#[derive(Clone, Copy, Debug)]
struct TagRun {
    at: usize,
    first: Tag,
    last: Tag,
    length: usize,
    /// Its first tag starts a line.
    starts_line: bool,
    /// It is laid out as a call's tags are, and not as a mention of them within a line.
    stands_apart: bool,
    /// Where a `<tool_call>` among them starts.
    next_call: Option<usize>,
}

/// What is known of a `<parameter=KEY>`. For any other tag, all of this is false.
#[derive(Clone, Copy, Default)]
pub(super) struct ParameterTag {
    /// The key is well formed.
    pub(super) has_key: bool,
    /// The key is one of the tool's own.
    pub(super) is_argument: bool,
    /// A line break follows the tag.
    pub(super) ends_line: bool,
}

/// A tag within a value, and how it is laid out.
#[derive(Clone, Copy)]
struct FoundTag {
    tag: Tag,
    at: usize,
    parameter: ParameterTag,
    starts_line: bool,
    /// The value began on its opening tag's line, so line breaks tell nothing. This is false within
    /// one of the strings of an array or object.
    is_inline: bool,
}

/// What a tag does to the run before it.
#[derive(PartialEq)]
enum RunEffect {
    /// It joins the run, and with that the value has ended.
    EndsValue,
    /// It joins the run, which needs more tags to end the value.
    Joins,
    /// It cannot follow, so the run was only text.
    Breaks,
}

/// Where a value ends.
pub(super) struct ValueEnd {
    pub(super) at: usize,
    /// Its run begins with `</parameter>`.
    pub(super) is_closed: bool,
    /// Where the next call's `<tool_call>` starts, if it has come.
    pub(super) next_call: Option<usize>,
}

impl OpenValue {
    pub(super) fn new(key: String, start: usize, arguments: &Arguments) -> Self {
        let expected = arguments.expected(&key);
        let types = expected.types();
        Self {
            start,
            has_lines: false,
            markup: None,
            element: None,
            quote_depth: 0,
            run: None,
            is_doubtful: false,
            strings: types.has_containers().then(QuoteTracker::default),
            is_text: expected.admits_free_text(),
            may_stream: arguments.may_stream(&key),
            types,
            key,
        }
    }

    /// Whether a grammar has it written as JSON.
    pub(super) fn is_json(&self) -> bool {
        self.types.has_containers() && !self.is_text
    }

    /// Takes each character, whether or not it is part of a tag. `text` ends with it.
    pub(super) fn push_char(&mut self, character: char, text: &str) {
        self.has_lines |= character == '\n';
        if let Some(strings) = &mut self.strings {
            strings.push(character);
        }
        let start_of = |tag: &str| text.ends_with(tag).then(|| text.len() - tag.len());
        self.markup = self.markup.or_else(|| MARKUP.into_iter().find_map(start_of));
        self.element = self.element.or_else(|| start_of(ELEMENT));
        if self.quote_depth > 0 && (text.ends_with(PARAMETER_OPEN) || text.ends_with("<parameter "))
        {
            self.quote_depth += 1;
        }
    }

    /// Something has come that cannot be part of an ending, so the run before it is text too.
    pub(super) fn continue_as_text(&mut self, text: &str) {
        let Some(run) = self.run.take() else { return };
        let closes_nothing = self.element.is_none_or(|element| element > run.at);
        if run.first == Tag::ParameterClose && run.starts_line && closes_nothing {
            let after = text[run.at + PARAMETER_CLOSE.len()..].trim_start_matches([' ', '\t']);
            self.is_doubtful |= after.starts_with(['\r', '\n', '<']);
        }
    }

    /// Takes a tag that starts `at` this offset. If that ends the value, the caller reads the tag
    /// as one of the call's own.
    pub(super) fn push_tag(
        &mut self,
        tag: Tag,
        at: usize,
        text: &str,
        parameter: ParameterTag,
    ) -> Option<ValueEnd> {
        if self.quote_depth > 0 {
            if tag == Tag::ParameterClose {
                self.quote_depth -= 1;
            }
            return None;
        }
        let starts_line = text[..at].ends_with('\n') && at > self.start;
        let is_inline = !text[self.start..].starts_with(['\r', '\n'])
            && self.strings.as_ref().is_none_or(|strings| strings.open.is_none());
        let found = FoundTag { tag, at, parameter, starts_line, is_inline };
        if let Some(mut run) = self.run {
            run.stands_apart |= found.stands_apart();
            let effect = self.effect_on_run(run, found, text);
            if effect != RunEffect::Breaks {
                let next_call = run.next_call.or((tag == Tag::CallOpen).then_some(at));
                self.run = Some(TagRun { last: tag, length: run.length + 1, next_call, ..run });
                return (effect == RunEffect::EndsValue).then(|| run.end());
            }
            self.continue_as_text(text);
        }
        self.read_first_tag(found, text)
    }

    fn effect_on_run(&self, run: TagRun, found: FoundTag, text: &str) -> RunEffect {
        use RunEffect::{Breaks, EndsValue, Joins};

        // The run's first tag is where a closing tag belongs, or the value is no string that might
        // hold it.
        let is_exact = run.starts_line || found.is_inline || !self.types.has(JsonType::String);
        let is_plain = self.is_plain_before(run.at);
        match (run.last, found.tag) {
            // The endings that any value may have.
            (Tag::FunctionClose, Tag::CallClose) if run.stands_apart => EndsValue,
            (Tag::FunctionClose, Tag::CallClose) => Joins,
            _ if !is_plain && !found.starts_line => Breaks,
            (Tag::ParameterClose, Tag::ParameterOpen) => {
                let opens_next = found.parameter.is_argument || is_exact && found.parameter.has_key;
                if opens_next && run.stands_apart { EndsValue } else { Breaks }
            }
            (Tag::ParameterClose, Tag::FunctionClose) => Joins,

            // The careless endings.
            _ if !is_plain => Breaks,
            (Tag::ParameterClose, Tag::ParameterClose) => {
                // The tag may be doubled. But if the first is within a line and the second starts
                // the next, this is a well-formed string that ends in the text `</parameter>`.
                let is_doubled = run.length == 1
                    && text[run.at..found.at].matches('\n').count() <= 1
                    && (is_exact || !found.starts_line);
                if is_doubled { Joins } else { Breaks }
            }
            (_, Tag::ParameterOpen | Tag::ParameterClose) => Breaks,
            (_, Tag::CallClose) if run.stands_apart && run.first != Tag::CallClose => EndsValue,
            (_, Tag::CallClose | Tag::FunctionClose | Tag::CallOpen) => Joins,
            (_, Tag::FunctionOpen) => {
                let is_closed = run.first == Tag::ParameterClose && is_exact;
                let opens_next_call = is_closed || run.next_call.is_some();
                if opens_next_call && run.stands_apart { EndsValue } else { Breaks }
            }
        }
    }

    /// Takes a tag that follows no run. It may begin one, end the value at once, or begin a quoted
    /// argument.
    fn read_first_tag(&mut self, found: FoundTag, text: &str) -> Option<ValueEnd> {
        let FoundTag { tag, at, parameter, starts_line, is_inline } = found;
        let stands_apart = found.stands_apart();
        let is_plain = self.is_plain_before(at);
        // The value may end here without its `</parameter>`.
        let may_end_unclosed = is_plain && (starts_line || is_inline && !self.has_lines);
        let run = TagRun {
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
            Tag::FunctionClose | Tag::CallClose if may_end_unclosed => self.run = Some(run),
            Tag::ParameterOpen if may_end_unclosed && parameter.is_argument => {
                return Some(run.end());
            }
            Tag::ParameterOpen if stands_apart && text.ends_with('>') => self.quote_depth = 1,
            _ => {}
        }
        None
    }

    fn is_plain_before(&self, at: usize) -> bool {
        self.markup.is_none_or(|markup| markup >= at)
    }

    /// Where the value ends if the turn ends here.
    pub(super) fn end_with_turn(&self) -> Option<ValueEnd> {
        self.run.filter(|run| self.is_plain_before(run.at)).map(TagRun::end)
    }

    /// The value in `text`, which ends with it. The line break at each end belongs to the tag.
    pub(super) fn content<'a>(&self, text: &'a str) -> &'a str {
        let raw = &text[self.start..];
        let line_break = if raw.starts_with("\r\n") { "\r\n" } else { "\n" };
        let value = raw.strip_prefix(line_break).unwrap_or(raw);
        value.strip_suffix(line_break).or(value.strip_suffix('\n')).unwrap_or(value)
    }

    /// Streams as much of `text` as is sure to be the beginning of a string.
    pub(super) fn stream(&self, text: &str, arguments: &mut Arguments) {
        let text = &text[..self.run.map_or(text.len(), |run| run.at)];
        let sure = self.content(text);
        let sure = sure.strip_suffix('\r').unwrap_or(sure);
        let is_string =
            || !self.types.may_be_literal(&sure[..sure.floor_char_boundary(SNIFFED_BYTES)]);
        let streamed = arguments.streamed();
        if self.is_text && self.may_stream && sure.len() > streamed && (streamed > 0 || is_string())
        {
            arguments.stream_string(&self.key, &sure[streamed..]);
        }
    }
}

impl FoundTag {
    /// Whether it is laid out as a call's tags are, and not as a mention of one within a line.
    fn stands_apart(self) -> bool {
        self.starts_line || self.parameter.ends_line || self.is_inline
    }
}

impl TagRun {
    fn end(self) -> ValueEnd {
        ValueEnd {
            at: self.at,
            is_closed: self.first == Tag::ParameterClose,
            next_call: self.next_call,
        }
    }
}
