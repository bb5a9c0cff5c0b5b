//! Finds the calls in an answer as it arrives.

use std::mem::take;
use std::sync::Arc;

use super::json::Object;
use super::{CALL_CLOSE, CALL_OPEN, FUNCTION_CLOSE, FUNCTION_OPEN, Parsed, Tool, xml};
use crate::ToolCall;

/// A part of an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    /// Anything that is not a whole call of a tool on offer.
    Text(String),
    /// A whole call.
    Call(ToolCall),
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
    },
    Json(Object),
}

/// Splits an answer into text and calls, in either style. The result does not depend on how the
/// answer is cut. A call is given only once it is whole, since a part could not be taken back.
#[derive(Debug)]
pub struct CallStream {
    tools: Arc<[Tool]>,
    state: State,
    /// Text that may yet turn out to be a call, or the white space before one.
    held: String,
    /// The length of the white space that `held` starts with.
    space: usize,
    ready: Vec<Segment>,
}

impl CallStream {
    /// A stream in which these tools may be called.
    pub fn new(tools: Arc<[Tool]>) -> Self {
        Self { tools, state: State::Text, held: String::new(), space: 0, ready: Vec::new() }
    }

    /// Takes more of the answer, and gives what that settles.
    pub fn push(&mut self, text: &str) -> Vec<Segment> {
        text.chars().for_each(|letter| self.read(letter));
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
        self.release(self.held.len());
        self.ready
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
                    object.push(letter, &self.tools);
                    self.state = State::Json(object);
                } else if body == FUNCTION_OPEN {
                    self.state = State::Xml { start: *start, named: false };
                } else if !FUNCTION_OPEN.starts_with(body) {
                    self.settle(Parsed::Broken);
                }
                return;
            }
            State::Xml { start, named } => {
                let body = &self.held[*start..];
                let closes = body.ends_with(FUNCTION_CLOSE) || body.ends_with(CALL_CLOSE);
                if *named && !closes || !*named && !matches!(letter, '>' | '\n') {
                    return;
                }
                *named = true;
                xml::parse(body, &self.tools, false)
            }
            State::Json(object) => object.push(letter, &self.tools),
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
            self.state = State::Xml { start: self.space, named: false };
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
                self.state = State::Text;
                self.release(self.held.len());
            }
            Parsed::Call(call) => {
                self.ready.push(Segment::Call(call));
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
