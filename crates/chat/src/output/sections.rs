//! Splits generated text into reasoning and answer, and applies the stop strings of each.

use std::mem::take;

use super::scanner::Scanner;
use super::{Delta, OutputOptions};
use crate::{THINK_CLOSE, THINK_OPEN};

/// Where in a reply the next token falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Only white space so far, so a reasoning block may still open.
    Start,
    /// Inside the reasoning block.
    Reasoning,
    /// After it, or in a reply that has none.
    Answer,
}

#[derive(Debug)]
pub(super) struct Sections {
    pub(super) current: Phase,
    /// What is ready to be handed out.
    pub(super) ready: Delta,
    raw: bool,
    /// The tokenizer has no tokens for the tags, so they are looked for in the text.
    spelled_tags: bool,
    /// The text of `Phase::Start`.
    opening: String,
    close_tag: Scanner,
    reasoning_stops: Scanner,
    answer_stops: Scanner,
    /// The line breaks that follow a tag belong to the tag.
    after_tag: bool,
}

impl Sections {
    pub(super) fn new(in_reasoning: bool, spelled_tags: bool, options: OutputOptions) -> Self {
        Self {
            current: if in_reasoning { Phase::Reasoning } else { Phase::Start },
            ready: Delta::default(),
            raw: options.raw,
            spelled_tags,
            opening: String::new(),
            close_tag: Scanner::new(vec![THINK_CLOSE.into()]),
            reasoning_stops: Scanner::new(options.reasoning_stop),
            answer_stops: Scanner::new(options.stop),
            after_tag: in_reasoning,
        }
    }

    pub(super) fn push(&mut self, text: &str) {
        for letter in text.chars() {
            match self.current {
                Phase::Start => self.push_opening(letter),
                Phase::Reasoning if self.spelled_tags => {
                    let mut passed = String::new();
                    let closed = self.close_tag.push(letter, &mut passed).is_some();
                    self.write(&passed);
                    if closed {
                        self.close();
                    }
                }
                _ => self.write(letter.encode_utf8(&mut [0; 4])),
            }
        }
    }

    fn push_opening(&mut self, letter: char) {
        let only_space = self.opening.chars().next_back().is_none_or(char::is_whitespace);
        self.opening.push(letter);
        if only_space && letter.is_whitespace() {
            return;
        }
        let tag = self.opening.trim_start();
        if self.spelled_tags && tag == THINK_OPEN {
            self.opening.truncate(self.opening.len() - THINK_OPEN.len());
            self.open();
        } else if !(self.spelled_tags && THINK_OPEN.starts_with(tag)) {
            self.begin_answer();
        }
    }

    fn begin_answer(&mut self) {
        self.current = Phase::Answer;
        let opening = take(&mut self.opening);
        self.write(&opening);
    }

    pub(super) fn open(&mut self) {
        let space = take(&mut self.opening);
        self.enter(Phase::Reasoning, &(space + THINK_OPEN));
    }

    pub(super) fn close(&mut self) {
        self.flush();
        self.enter(Phase::Answer, THINK_CLOSE);
    }

    fn enter(&mut self, section: Phase, tag: &str) {
        self.current = section;
        self.after_tag = true;
        if self.raw && !self.ready.stopped {
            self.ready.content += tag;
        }
    }

    /// Hands out the text that was held back in case it began a tag or a stop string.
    pub(super) fn flush(&mut self) {
        if self.current == Phase::Start {
            self.begin_answer();
        }
        let mut passed = String::new();
        self.close_tag.flush(&mut passed);
        self.write(&passed);
        let (stops, output) = self.outlet();
        stops.flush(output);
    }

    fn write(&mut self, text: &str) {
        for letter in text.chars() {
            self.after_tag &= letter == '\n' && !self.raw;
            if !self.after_tag && !self.ready.stopped {
                let (stops, output) = self.outlet();
                self.ready.stop_string = stops.push(letter, output);
                self.ready.stopped = self.ready.stop_string.is_some();
            }
        }
    }

    fn outlet(&mut self) -> (&mut Scanner, &mut String) {
        match (self.current, self.raw) {
            (Phase::Reasoning, false) => (&mut self.reasoning_stops, &mut self.ready.reasoning),
            (Phase::Reasoning, true) => (&mut self.reasoning_stops, &mut self.ready.content),
            _ => (&mut self.answer_stops, &mut self.ready.content),
        }
    }
}
