//! Splits generated text into reasoning and answer, and applies the stop strings of each.

use std::mem::take;

use super::options::OutputOptions;
use super::scanner::Scanner;
use crate::markup::{THINK_CLOSE, THINK_OPEN};

/// The text that a token made final. Either part may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delta {
    /// More of the `<think>` block.
    pub reasoning: String,
    /// More of the answer.
    pub content: String,
    /// A stop id or stop string has ended the output. Later tokens add nothing.
    pub stopped: bool,
    /// The stop string that ended it, if one did.
    pub stop_string: Option<String>,
}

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

/// Sorts a reply's text into its two sections, a character at a time.
#[derive(Debug)]
pub(super) struct Sections {
    pub(super) phase: Phase,
    /// What is ready to be handed out.
    pub(super) ready: Delta,
    raw: bool,
    /// The tokenizer has no tokens for the tags, so they are looked for in the text.
    spelled_tags: bool,
    /// What has come during `Phase::Start`: white space, and perhaps the beginning of `<think>`.
    opening: String,
    /// Looks for `</think>`, if the tags are spelled.
    close_tag: Scanner,
    reasoning_stops: Scanner,
    answer_stops: Scanner,
    /// Only line breaks have come since a tag. They belong to the tag, and are dropped.
    after_tag: bool,
}

impl Sections {
    pub(super) fn new(in_reasoning: bool, spelled_tags: bool, options: OutputOptions) -> Self {
        Self {
            phase: if in_reasoning { Phase::Reasoning } else { Phase::Start },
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
        for character in text.chars() {
            match self.phase {
                Phase::Start => self.push_opening(character),
                Phase::Reasoning if self.spelled_tags => {
                    let mut passed = String::new();
                    let closed = self.close_tag.push(character, &mut passed).is_some();
                    self.write(&passed);
                    if closed {
                        self.close_reasoning();
                    }
                }
                _ => self.write(character.encode_utf8(&mut [0; 4])),
            }
        }
    }

    /// Takes a character while it is not yet known whether the reply begins with reasoning.
    fn push_opening(&mut self, character: char) {
        let only_space = self.opening.chars().next_back().is_none_or(char::is_whitespace);
        self.opening.push(character);
        if only_space && character.is_whitespace() {
            return;
        }
        let tag = self.opening.trim_start();
        if self.spelled_tags && tag == THINK_OPEN {
            self.opening.truncate(self.opening.len() - THINK_OPEN.len());
            self.open_reasoning();
        } else if !(self.spelled_tags && THINK_OPEN.starts_with(tag)) {
            self.begin_answer();
        }
    }

    fn begin_answer(&mut self) {
        self.phase = Phase::Answer;
        let opening = take(&mut self.opening);
        self.write(&opening);
    }

    pub(super) fn open_reasoning(&mut self) {
        let space = take(&mut self.opening);
        self.enter(Phase::Reasoning, &(space + THINK_OPEN));
    }

    pub(super) fn close_reasoning(&mut self) {
        self.flush();
        self.enter(Phase::Answer, THINK_CLOSE);
    }

    /// Changes the phase at a tag, which only raw output shows.
    fn enter(&mut self, phase: Phase, tag: &str) {
        self.phase = phase;
        self.after_tag = true;
        if self.raw && !self.ready.stopped {
            self.ready.content += tag;
        }
    }

    /// Hands out the text that was held back in case it began a tag or a stop string.
    pub(super) fn flush(&mut self) {
        if self.phase == Phase::Start {
            self.begin_answer();
        }
        let mut passed = String::new();
        self.close_tag.flush(&mut passed);
        self.write(&passed);
        let (stops, output) = self.destination();
        stops.flush(output);
    }

    /// Passes text through the current section's stop strings, and on into `ready`.
    fn write(&mut self, text: &str) {
        for character in text.chars() {
            if character != '\n' || self.raw {
                self.after_tag = false;
            }
            if !self.after_tag && !self.ready.stopped {
                let (stops, output) = self.destination();
                self.ready.stop_string = stops.push(character, output);
                self.ready.stopped = self.ready.stop_string.is_some();
            }
        }
    }

    /// The current section's stop strings, and the part of `ready` that its text goes to.
    fn destination(&mut self) -> (&mut Scanner, &mut String) {
        match (self.phase, self.raw) {
            (Phase::Reasoning, false) => (&mut self.reasoning_stops, &mut self.ready.reasoning),
            (Phase::Reasoning, true) => (&mut self.reasoning_stops, &mut self.ready.content),
            _ => (&mut self.answer_stops, &mut self.ready.content),
        }
    }
}
