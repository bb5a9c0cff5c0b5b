//! Finds the calls in an answer as it arrives.

use std::mem::take;
use std::sync::Arc;

use super::arguments::{Arguments, CallProgress};
use super::json::JsonCallParser;
use super::tool::{CallStyle, Tool};
use super::xml::{XmlCallParser, bare};
use crate::markup::{CALL_CLOSE, CALL_OPEN, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE};

/// Tags that are dropped after a call, however many of them come.
const CLOSING_TAGS: [&str; 3] = [CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE];

/// A part of an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum AnswerSegment {
    /// Anything that is not a whole call of a tool on offer.
    Text(String),
    /// A call of this tool begins. Its arguments follow, and then `Whole` or `Abandoned`.
    Begun(String),
    /// More of the call's arguments, as JSON.
    Arguments(String),
    /// The call is whole, and its arguments add up to an object.
    Whole,
    /// The call was cut or broken, and its arguments are not JSON. Its markup follows as text.
    Abandoned,
}

/// Where the answer stands in relation to a call, from which a guide chooses its grammar.
pub(crate) enum CallPosition<'a> {
    Outside,
    /// `<tool_call>` has come, and then this text, which does not yet hold a whole name.
    Opening(&'a str),
    /// The tool's name has ended. `tool` is its index.
    Named {
        tool: usize,
        style: CallStyle,
        after_name: &'a str,
    },
}

/// What the stream is reading. Offsets are into [`ToolCallParser::held`].
#[derive(Clone, Debug)]
enum ParserState {
    /// What is held is white space, and then perhaps the beginning of a tag.
    Text,
    /// The same, just after a call, where its closing tags may come.
    AfterCall,
    /// `<tool_call>` has come, and what follows its white space starts here.
    Opened(usize),
    /// `<function=` has come, and the name starts here.
    Naming(usize),
    Xml(XmlCallParser),
    Json(JsonCallParser),
}

/// The tool-call parser. It splits an answer into text and calls, in either style.
///
/// The result does not depend on the pieces in which the answer arrives, except in how much of a
/// broken call is streamed before it is abandoned.
#[derive(Clone, Debug)]
pub struct ToolCallParser {
    tools: Arc<[Tool]>,
    state: ParserState,
    /// Text that may yet turn out to be a call, or the white space before one.
    held: String,
    /// The length of the white space that `held` starts with.
    leading_space: usize,
    /// Where in `held` the call's `<tool_call>` ends, if it has one.
    opened: Option<usize>,
    /// How many bytes of the call's arguments have been handed out; `None` before `AnswerSegment::Begun`.
    sent: Option<usize>,
    /// Calls that have not begun wait until they are whole.
    holds_calls: bool,
    /// The segments that have not been handed out yet.
    ready: Vec<AnswerSegment>,
}

impl ToolCallParser {
    /// A stream in which these tools may be called.
    pub fn new(tools: Arc<[Tool]>) -> Self {
        Self {
            tools,
            state: ParserState::Text,
            held: String::new(),
            leading_space: 0,
            opened: None,
            sent: None,
            holds_calls: false,
            ready: Vec::new(),
        }
    }

    /// From now on a call is handed out only once it is whole, so it is never abandoned. One that
    /// has already begun goes on streaming.
    pub fn hold_calls(&mut self) {
        self.holds_calls = true;
    }

    /// Takes more of the answer, and returns the segments that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<AnswerSegment> {
        for character in text.chars() {
            self.read(character);
        }
        let may_stream = !self.holds_calls || self.sent.is_some();
        if may_stream {
            if let ParserState::Xml(call) = &mut self.state {
                call.stream_value();
            }
            if self.state.arguments().is_some_and(|arguments| arguments.begun) {
                self.send_arguments();
            }
        }
        take(&mut self.ready)
    }

    /// Gives what was held back. `ended` says that the model ended its turn, and was not cut off.
    pub fn finish(mut self, ended: bool) -> Vec<AnswerSegment> {
        match &mut self.state {
            ParserState::Xml(call) if ended => {
                let progress = call.finish();
                self.settle(progress);
            }
            ParserState::AfterCall => self.held.clear(),
            _ => {}
        }
        self.settle(CallProgress::Broken);
        self.ready
    }

    pub(crate) fn position(&self) -> CallPosition<'_> {
        let named = match &self.state {
            ParserState::Xml(call) => Some((CallStyle::Xml, call.after_name())),
            ParserState::Json(call) => call.after_name().map(|text| (CallStyle::Json, text)),
            _ => None,
        };
        match (named, self.state.arguments(), self.opened) {
            (Some((style, after_name)), Some(arguments), _) => {
                CallPosition::Named { tool: arguments.tool, style, after_name }
            }
            (_, _, Some(opened)) => CallPosition::Opening(&self.held[opened..]),
            _ => CallPosition::Outside,
        }
    }

    /// The JSON that is being written within a call, with an offset that tells it from the call's
    /// other values.
    pub(crate) fn open_json(&self) -> Option<(usize, &str)> {
        match &self.state {
            ParserState::Xml(call) => call.open_json(),
            ParserState::Json(call) => Some((0, call.after_name()?)),
            _ => None,
        }
    }

    /// Whether the bytes in `more` would open an XML argument that the call already has.
    pub(crate) fn repeats_argument(&self, more: &[&[u8]]) -> bool {
        matches!(&self.state, ParserState::Xml(call) if call.repeats(more))
    }

    /// Whether the bytes in `more` would end partway through the tag of such an argument.
    pub(crate) fn nears_repeat(&self, more: &[&[u8]]) -> bool {
        matches!(&self.state, ParserState::Xml(call) if call.nears_repeat(more))
    }

    /// Hands out the arguments that are new, after `AnswerSegment::Begun` if they are the first.
    fn send_arguments(&mut self) {
        let Some(arguments) = self.state.arguments() else { return };
        if self.sent.is_none() {
            self.ready.push(AnswerSegment::Begun(arguments.name().into()));
        }
        let sent = self.sent.replace(arguments.json.len()).unwrap_or(0);
        if sent < arguments.json.len() {
            self.ready.push(AnswerSegment::Arguments(arguments.json[sent..].into()));
        }
    }

    fn read(&mut self, character: char) {
        self.held.push(character);
        let progress = match &mut self.state {
            ParserState::Text | ParserState::AfterCall => return self.read_text(character),
            &mut ParserState::Opened(start) => self.read_opening(start),
            &mut ParserState::Naming(start) => self.read_name(start, character),
            ParserState::Xml(call) => call.push(character),
            ParserState::Json(call) => call.push(character, &self.tools),
        };
        self.settle(progress);
    }

    /// Outside a call: holds white space and what may become a tag, and releases the rest.
    fn read_text(&mut self, character: char) {
        let closing: &[&str] =
            if matches!(self.state, ParserState::AfterCall) { &CLOSING_TAGS } else { &[] };
        let tag = &self.held[self.leading_space..];
        if character.is_whitespace() && tag.len() == character.len_utf8() {
            self.leading_space = self.held.len();
        } else if tag == CALL_OPEN {
            self.open();
        } else if tag == FUNCTION_OPEN {
            // Qwen's coder models sometimes leave the outer tag out.
            self.state = ParserState::Naming(self.held.len());
        } else if closing.contains(&tag) {
            self.held.clear();
            self.leading_space = 0;
        } else if ![CALL_OPEN, FUNCTION_OPEN]
            .iter()
            .chain(closing)
            .any(|known| known.starts_with(tag))
        {
            self.state = ParserState::Text;
            if tag.len() == character.len_utf8() {
                return self.release(self.held.len());
            }
            // The character that broke one tag may begin another.
            self.release(self.held.len() - character.len_utf8());
            self.read_text(character);
        }
    }

    fn open(&mut self) {
        self.state = ParserState::Opened(self.held.len());
        self.opened = Some(self.held.len());
    }

    /// After `<tool_call>`: what comes next decides the style. A doubled tag is skipped.
    fn read_opening(&mut self, start: usize) -> CallProgress {
        match self.held[start..].trim_start() {
            "" => self.state = ParserState::Opened(self.held.len()),
            CALL_OPEN => self.open(),
            FUNCTION_OPEN => self.state = ParserState::Naming(self.held.len()),
            "{" => {
                let mut call = JsonCallParser::default();
                call.push('{', &self.tools);
                self.state = ParserState::Json(call);
            }
            body if CALL_OPEN.starts_with(body) || FUNCTION_OPEN.starts_with(body) => {}
            _ => return CallProgress::Broken,
        }
        CallProgress::Unfinished
    }

    /// After `<function=`: the name ends at a `>`, or at a line break if the model left that out.
    fn read_name(&mut self, start: usize, character: char) -> CallProgress {
        match character {
            '<' => CallProgress::Broken,
            '>' | '\n' => {
                let name = &self.held[start..self.held.len() - 1];
                let named = |name| Arguments::new(&self.tools, name);
                let Some(arguments) = named(name).or_else(|| named(bare(name))) else {
                    return CallProgress::Broken;
                };
                self.state = ParserState::Xml(XmlCallParser::new(arguments));
                CallProgress::Unfinished
            }
            _ => CallProgress::Unfinished,
        }
    }

    /// Acts on a call that has ended or broken.
    fn settle(&mut self, progress: CallProgress) {
        match progress {
            CallProgress::Unfinished => {}
            CallProgress::Broken => {
                self.state = ParserState::Text;
                self.opened = None;
                if self.sent.take().is_some() {
                    self.ready.push(AnswerSegment::Abandoned);
                }
                self.release(self.held.len());
            }
            CallProgress::Whole { unread } => {
                self.send_arguments();
                self.ready.push(AnswerSegment::Whole);
                self.state = ParserState::AfterCall;
                self.opened = None;
                self.sent = None;
                self.leading_space = 0;
                let held = take(&mut self.held);
                for character in held[held.len() - unread..].chars() {
                    self.read(character);
                }
            }
        }
    }

    /// Gives the first `length` bytes of what is held as text.
    fn release(&mut self, length: usize) {
        self.leading_space = 0;
        let text = self.held.drain(..length);
        match self.ready.last_mut() {
            Some(AnswerSegment::Text(ready)) => ready.extend(text),
            _ if length > 0 => self.ready.push(AnswerSegment::Text(text.collect())),
            _ => {}
        }
    }
}

impl ParserState {
    fn arguments(&self) -> Option<&Arguments> {
        match self {
            Self::Xml(call) => Some(&call.arguments),
            Self::Json(call) => call.arguments.as_ref(),
            _ => None,
        }
    }
}
