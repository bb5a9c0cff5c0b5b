//! Finds the calls in an answer as it arrives.

use std::mem::take;
use std::sync::Arc;

use super::arguments::Arguments;
use super::{
    CALL_CLOSE, CALL_OPEN, CallStyle, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, Parsed, Tool,
    json, xml,
};

/// Tags that are dropped after a call, however many of them come.
const CLOSING_TAGS: [&str; 3] = [CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE];

/// A part of an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    /// Anything that is not a whole call of a tool on offer.
    Text(String),
    /// A call of this tool begins. Its arguments follow, and then one of the two ends.
    Begun(String),
    /// More of the call's arguments, as JSON.
    Arguments(String),
    /// The call is whole, and its arguments add up to an object.
    Whole,
    /// The call was cut or broken, and its arguments are not JSON. Its markup follows as text.
    Abandoned,
}

/// Where in a call the answer is.
pub(crate) enum Position<'a> {
    Outside,
    /// `<tool_call>` has come, and then this, in which no name has ended.
    Opening(&'a str),
    Named {
        tool: usize,
        style: CallStyle,
        after_name: &'a str,
    },
}

/// Offsets are into what is held.
#[derive(Clone, Debug)]
enum State {
    /// What is held is white space, and then perhaps the beginning of a tag.
    Text,
    /// The same, just after a call, where its closing tags may come.
    AfterCall,
    /// `<tool_call>` has come, and what follows its white space starts here.
    Opened(usize),
    /// `<function=` has come, and the name starts here.
    Naming(usize),
    Xml(xml::Call),
    Json(json::Call),
}

/// Splits an answer into text and calls, in either style. The result does not depend on how the
/// answer is cut, but for calls that are abandoned.
#[derive(Clone, Debug)]
pub struct CallStream {
    tools: Arc<[Tool]>,
    state: State,
    /// Text that may yet turn out to be a call, or the white space before one.
    held: String,
    /// The length of the white space that `held` starts with.
    space: usize,
    /// Where in `held` the call's `<tool_call>` ends, if it has one.
    opened: Option<usize>,
    /// How much of the call's arguments has been given, if it has begun.
    given: Option<usize>,
    /// Calls that have not begun wait until they are whole.
    cautious: bool,
    ready: Vec<Segment>,
}

impl CallStream {
    /// A stream in which these tools may be called.
    pub fn new(tools: Arc<[Tool]>) -> Self {
        Self {
            tools,
            state: State::Text,
            held: String::new(),
            space: 0,
            opened: None,
            given: None,
            cautious: false,
            ready: Vec::new(),
        }
    }

    /// From now on a call begins only once it is whole, so none of these is abandoned.
    pub fn hold_calls(&mut self) {
        self.cautious = true;
    }

    /// Takes more of the answer, and gives what that settles.
    pub fn push(&mut self, text: &str) -> Vec<Segment> {
        for letter in text.chars() {
            self.read(letter);
        }
        if !self.cautious || self.given.is_some() {
            if let State::Xml(call) = &mut self.state {
                call.show();
            }
            if self.state.arguments().is_some_and(|arguments| arguments.begun) {
                self.give_arguments();
            }
        }
        take(&mut self.ready)
    }

    /// Gives what was held back. `ended` says that the model ended its turn, and was not cut off.
    pub fn finish(mut self, ended: bool) -> Vec<Segment> {
        match &mut self.state {
            State::Xml(call) if ended => {
                let parsed = call.finish();
                self.settle(parsed);
            }
            State::AfterCall => self.held.clear(),
            _ => {}
        }
        self.settle(Parsed::Broken);
        self.ready
    }

    pub(crate) fn position(&self) -> Position<'_> {
        let named = match &self.state {
            State::Xml(call) => Some((CallStyle::Xml, call.after_name())),
            State::Json(call) => call.after_name().map(|text| (CallStyle::Json, text)),
            _ => None,
        };
        match (named, self.state.arguments(), self.opened) {
            (Some((style, after_name)), Some(arguments), _) => {
                Position::Named { tool: arguments.tool, style, after_name }
            }
            (_, _, Some(opened)) => Position::Opening(&self.held[opened..]),
            _ => Position::Outside,
        }
    }

    /// The JSON that is being written within a call, and where it starts among the call's values.
    pub(crate) fn open_json(&self) -> Option<(usize, &str)> {
        match &self.state {
            State::Xml(call) => call.open_json(),
            State::Json(call) => Some((0, call.after_name()?)),
            _ => None,
        }
    }

    /// Whether the bytes in `more` would open an XML argument that the call already has.
    pub(crate) fn repeats_argument(&self, more: &[&[u8]]) -> bool {
        matches!(&self.state, State::Xml(call) if call.repeats(more))
    }

    /// Whether they would end in the beginning of such an argument's tag.
    pub(crate) fn nears_repeat(&self, more: &[&[u8]]) -> bool {
        matches!(&self.state, State::Xml(call) if call.nears_repeat(more))
    }

    fn give_arguments(&mut self) {
        let Some(arguments) = self.state.arguments() else { return };
        if self.given.is_none() {
            self.ready.push(Segment::Begun(arguments.name().into()));
        }
        let given = self.given.replace(arguments.json.len()).unwrap_or(0);
        if given < arguments.json.len() {
            self.ready.push(Segment::Arguments(arguments.json[given..].into()));
        }
    }

    fn read(&mut self, letter: char) {
        self.held.push(letter);
        let parsed = match &mut self.state {
            State::Text | State::AfterCall => return self.read_text(letter),
            &mut State::Opened(start) => self.read_opening(start),
            &mut State::Naming(start) => self.read_name(start, letter),
            State::Xml(call) => call.push(letter),
            State::Json(call) => call.push(letter, &self.tools),
        };
        self.settle(parsed);
    }

    fn read_text(&mut self, letter: char) {
        let closing: &[&str] =
            if matches!(self.state, State::AfterCall) { &CLOSING_TAGS } else { &[] };
        let tag = &self.held[self.space..];
        if letter.is_whitespace() && tag.len() == letter.len_utf8() {
            self.space = self.held.len();
        } else if tag == CALL_OPEN {
            self.open();
        } else if tag == FUNCTION_OPEN {
            // Qwen's coder models sometimes leave the outer tag out.
            self.state = State::Naming(self.held.len());
        } else if closing.contains(&tag) {
            self.held.clear();
            self.space = 0;
        } else if ![CALL_OPEN, FUNCTION_OPEN].iter().chain(closing).any(|it| it.starts_with(tag)) {
            self.state = State::Text;
            if tag.len() == letter.len_utf8() {
                return self.release(self.held.len());
            }
            // The letter that broke one tag may begin another.
            self.release(self.held.len() - letter.len_utf8());
            self.read_text(letter);
        }
    }

    fn open(&mut self) {
        self.state = State::Opened(self.held.len());
        self.opened = Some(self.held.len());
    }

    fn read_opening(&mut self, start: usize) -> Parsed {
        match self.held[start..].trim_start() {
            "" => self.state = State::Opened(self.held.len()),
            CALL_OPEN => self.open(),
            FUNCTION_OPEN => self.state = State::Naming(self.held.len()),
            "{" => {
                let mut call = json::Call::default();
                call.push('{', &self.tools);
                self.state = State::Json(call);
            }
            body if CALL_OPEN.starts_with(body) || FUNCTION_OPEN.starts_with(body) => {}
            _ => return Parsed::Broken,
        }
        Parsed::Unfinished
    }

    fn read_name(&mut self, start: usize, letter: char) -> Parsed {
        match letter {
            '<' => Parsed::Broken,
            '>' | '\n' => {
                let name = &self.held[start..self.held.len() - 1];
                let named = |name| Arguments::new(&self.tools, name);
                let Some(arguments) = named(name).or_else(|| named(xml::bare(name))) else {
                    return Parsed::Broken;
                };
                self.state = State::Xml(xml::Call::new(arguments));
                Parsed::Unfinished
            }
            _ => Parsed::Unfinished,
        }
    }

    fn settle(&mut self, parsed: Parsed) {
        match parsed {
            Parsed::Unfinished => {}
            Parsed::Broken => {
                self.state = State::Text;
                self.opened = None;
                self.ready.extend(self.given.take().map(|_| Segment::Abandoned));
                self.release(self.held.len());
            }
            Parsed::Call { unread } => {
                self.give_arguments();
                self.ready.push(Segment::Whole);
                self.state = State::AfterCall;
                self.opened = None;
                self.given = None;
                self.space = 0;
                let held = take(&mut self.held);
                for letter in held[held.len() - unread..].chars() {
                    self.read(letter);
                }
            }
        }
    }

    /// Gives the first `length` bytes of what is held as text.
    fn release(&mut self, length: usize) {
        self.space = 0;
        let text = self.held.drain(..length);
        match self.ready.last_mut() {
            Some(Segment::Text(ready)) => ready.extend(text),
            _ if length > 0 => self.ready.push(Segment::Text(text.collect())),
            _ => {}
        }
    }
}

impl State {
    fn arguments(&self) -> Option<&Arguments> {
        match self {
            Self::Xml(call) => Some(&call.arguments),
            Self::Json(call) => call.arguments.as_ref(),
            _ => None,
        }
    }
}
