//! Finds the calls in an answer as it arrives.

use std::mem::take;
use std::sync::Arc;

use serde_json::Value;

use super::json::Object;
use super::preview::Preview;
use super::{CALL_CLOSE, CALL_OPEN, FUNCTION_CLOSE, FUNCTION_OPEN, Parsed, Tool, xml};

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

#[derive(Debug)]
enum State {
    /// What is held is white space, and then perhaps the beginning of a tag.
    Text,
    /// The same, just after a call, where its closing tag may come.
    AfterCall,
    /// `<tool_call>` has come, and what follows it starts at this offset.
    Opened(usize),
    /// `<function=` starts at this offset, and the name may have ended.
    Xml {
        start: usize,
        named: bool,
        cursor: xml::Cursor,
    },
    Json(Object),
}

/// Splits an answer into text and calls, in either style. The result does not depend on how the
/// answer is cut, but for calls that are abandoned.
#[derive(Debug)]
pub struct CallStream {
    tools: Arc<[Tool]>,
    state: State,
    /// Text that may yet turn out to be a call, or the white space before one.
    held: String,
    /// The length of the white space that `held` starts with.
    space: usize,
    preview: Preview,
    /// How much of the preview has been given, if its call has begun.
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
            preview: Preview::default(),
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
        text.chars().for_each(|letter| self.read(letter));
        if !self.cautious || self.given.is_some() {
            self.give_preview();
        }
        take(&mut self.ready)
    }

    /// Gives what was held back. `ended` says that the model ended its turn, and was not cut off.
    pub fn finish(mut self, ended: bool) -> Vec<Segment> {
        match self.state {
            State::Xml { start, .. } if ended => {
                self.settle(xml::parse(&self.held[start..], &self.tools, true));
            }
            State::AfterCall => self.held.clear(),
            _ => {}
        }
        self.settle(Parsed::Broken);
        self.ready
    }

    fn give_preview(&mut self) {
        if let State::Xml { start, named: true, cursor } = &mut self.state {
            while cursor.advance(&self.held[*start..], &self.tools, &mut self.preview).is_some() {}
        }
        let Some(tool) = self.preview.tool else { return };
        if self.given.is_none() {
            self.ready.push(Segment::Begun(self.tools[tool].name.clone()));
        }
        let given = self.given.replace(self.preview.json.len()).unwrap_or(0);
        if given < self.preview.json.len() {
            self.ready.push(Segment::Arguments(self.preview.json[given..].into()));
        }
    }

    fn read(&mut self, letter: char) {
        self.held.push(letter);
        let parsed = match &mut self.state {
            State::Text | State::AfterCall => return self.read_text(letter),
            State::Opened(start) => {
                let body = self.held[*start..].trim_start();
                *start = self.held.len() - body.len();
                if body == "{" {
                    let mut object = Object::default();
                    object.push(letter, &self.tools, &mut self.preview);
                    self.state = State::Json(object);
                } else if body == FUNCTION_OPEN {
                    self.state =
                        State::Xml { start: *start, named: false, cursor: Default::default() };
                } else if !FUNCTION_OPEN.starts_with(body) {
                    self.settle(Parsed::Broken);
                }
                return;
            }
            State::Xml { start, named, .. } => {
                let body = &self.held[*start..];
                let closes = body.ends_with(FUNCTION_CLOSE) || body.ends_with(CALL_CLOSE);
                if *named && !closes || !*named && !matches!(letter, '>' | '\n') {
                    return;
                }
                *named = true;
                xml::parse(body, &self.tools, false)
            }
            State::Json(object) => object.push(letter, &self.tools, &mut self.preview),
        };
        self.settle(parsed);
    }

    fn read_text(&mut self, letter: char) {
        let after_call = matches!(self.state, State::AfterCall);
        let tag = &self.held[self.space..];
        if letter.is_whitespace() && tag.len() == letter.len_utf8() {
            self.space = self.held.len();
        } else if tag == CALL_OPEN {
            self.state = State::Opened(self.held.len());
        } else if tag == FUNCTION_OPEN {
            // Qwen's coder models sometimes leave the outer tag out.
            self.state = State::Xml { start: self.space, named: false, cursor: Default::default() };
        } else if after_call && tag == CALL_CLOSE {
            (self.held, self.space) = (String::new(), 0);
        } else if !(CALL_OPEN.starts_with(tag)
            || FUNCTION_OPEN.starts_with(tag)
            || after_call && CALL_CLOSE.starts_with(tag))
        {
            self.state = State::Text;
            if tag.len() == letter.len_utf8() {
                return self.release(self.held.len());
            }
            // The letter that broke one tag may begin another.
            self.release(self.held.len() - letter.len_utf8());
            self.read_text(letter);
        }
    }

    fn settle(&mut self, parsed: Parsed) {
        match parsed {
            Parsed::Unfinished => {}
            Parsed::Broken => {
                (self.state, self.preview) = (State::Text, Preview::default());
                self.ready.extend(self.given.take().map(|_| Segment::Abandoned));
                self.release(self.held.len());
            }
            Parsed::Call(call) => {
                let (Preview { tool, json: shown, .. }, whole) =
                    (take(&mut self.preview), Value::Object(call.arguments).to_string());
                // A JSON member that is written twice takes its last value, unlike the preview.
                let named = tool.is_some_and(|tool| self.tools[tool].name == call.name);
                let given = self.given.take();
                let kept = given.filter(|&given| named && whole.starts_with(&shown[..given]));
                if kept.is_none() {
                    self.ready.extend(given.map(|_| Segment::Abandoned));
                    self.ready.push(Segment::Begun(call.name));
                }
                let rest = whole[kept.unwrap_or(0)..].into();
                self.ready.extend([Segment::Arguments(rest), Segment::Whole]);
                (self.state, self.held, self.space) = (State::AfterCall, String::new(), 0);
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
