//! Turns one reply's tokens into reasoning, text and calls.

use std::sync::Arc;
use std::vec::Drain;

use ninfer_chat::{CallStream, Delta, OutputStream, Phase, Segment, Tokenizer, Tool};
use ninfer_engine::LogProbs;

use super::{Block, Call, End, Plan, Update};
use crate::dialects::random_id;
use crate::error::{ApiError, Result};

/// A call that begins this close to the output limit is likely to be cut, so it waits until it is
/// whole.
const LAST_TOKENS: usize = 128;

pub(super) struct Reader<'a> {
    stream: OutputStream<'a>,
    raw: bool,
    /// The tokens that may still come.
    room: usize,
    pub(super) reasoning_tokens: usize,
    answer: Answer,
}

/// What follows the split into reasoning and answer.
struct Answer {
    tools: Arc<[Tool]>,
    calls: Option<CallStream>,
    single_call: bool,
    keeps_stop_string: bool,
    hides_reasoning: bool,
    called: bool,
    /// The reasoning so far, if tools may be called.
    reasoning: String,
    updates: Vec<Update>,
}

impl<'a> Reader<'a> {
    /// `limit` is the most tokens that the reply can have.
    pub(super) fn new(tokenizer: &'a Tokenizer, plan: &Plan, limit: usize) -> Result<Self> {
        let stream = OutputStream::new(tokenizer, plan.prompt.in_reasoning, plan.output.clone());
        let mut stream = stream.map_err(|e| ApiError::invalid("invalid_value", e))?;
        if let Some(shown) = plan.special_tokens {
            stream.show_special_tokens(shown);
        }
        let mut calls = (!plan.tools.is_empty()).then(|| CallStream::new(plan.tools.clone()));
        calls.iter_mut().filter(|_| !plan.streamed).for_each(CallStream::hold_calls);
        Ok(Self {
            stream,
            raw: plan.output.raw,
            room: limit,
            reasoning_tokens: 0,
            answer: Answer {
                tools: plan.tools.clone(),
                calls,
                single_call: plan.single_call,
                keeps_stop_string: plan.keeps_stop_string,
                hides_reasoning: plan.hides_reasoning,
                called: false,
                reasoning: String::new(),
                updates: Vec::new(),
            },
        })
    }

    pub(super) fn stream(&self) -> &OutputStream<'a> {
        &self.stream
    }

    /// Takes a token that is no end token, and says whether its text ends the reply.
    pub(super) fn read(&mut self, token: u32, log_probs: Option<LogProbs>) -> Option<End> {
        self.room = self.room.saturating_sub(1);
        if self.room < LAST_TOKENS {
            self.answer.calls.iter_mut().for_each(CallStream::hold_calls);
        }
        let before = self.stream.phase();
        let delta = self.stream.push(token);
        let reasons = [before, self.stream.phase()].contains(&Phase::Reasoning) && !self.raw;
        self.reasoning_tokens += usize::from(reasons);
        if let Some(odds) = log_probs.filter(|_| !reasons) {
            self.answer.updates.push(Update::LogProb(token, odds));
        }
        let stop_string = self.answer.show(delta);
        stop_string.map(End::StopString).or(self.answer.has_its_one_call().then_some(End::Calls))
    }

    /// What the tokens have settled since the last time.
    pub(super) fn updates(&mut self) -> Drain<'_, Update> {
        self.answer.updates.drain(..)
    }

    /// Gives what was held back, and the end to report.
    pub(super) fn finish(self, end: End) -> (Vec<Update>, End) {
        let Self { stream, mut answer, .. } = self;
        let phase = stream.phase();
        let stop_string = answer.show(stream.finish());
        if phase == Phase::Reasoning && end == End::Turn {
            answer.show_calls_in_reasoning();
        }
        let end = stop_string.map_or(end, End::StopString);
        let held = answer.calls.take().map(|calls| calls.finish(end == End::Turn));
        held.into_iter().flatten().for_each(|segment| answer.show_segment(segment));
        (answer.updates, if answer.called && !end.is_cut() { End::Calls } else { end })
    }
}

impl Answer {
    /// Gives the stop string that has ended the reply, if one has.
    fn show(&mut self, mut delta: Delta) -> Option<String> {
        if let Some(stop) = delta.stop_string.as_ref().filter(|_| self.keeps_stop_string) {
            delta.content += stop;
            // Every later delta names it again.
            self.keeps_stop_string = false;
        }
        if self.calls.is_some() {
            self.reasoning += &delta.reasoning;
        }
        if !delta.reasoning.is_empty() && !self.hides_reasoning {
            self.updates.push(Update::Block(Block::Reasoning(delta.reasoning)));
        }
        let segments = match &mut self.calls {
            _ if delta.content.is_empty() => Vec::new(),
            Some(calls) => calls.push(&delta.content),
            None => vec![Segment::Text(delta.content)],
        };
        segments.into_iter().for_each(|segment| self.show_segment(segment));
        delta.stop_string
    }

    /// Qwen's models sometimes forget to close their reasoning before they call, which would leave
    /// an agent with no answer at all. Calls that more reasoning follows were only drafts.
    fn show_calls_in_reasoning(&mut self) {
        let mut calls = CallStream::new(self.tools.clone());
        calls.hold_calls();
        let mut segments = calls.push(&self.reasoning);
        segments.extend(calls.finish(true));
        let last_text = segments.iter().rposition(|segment| matches!(segment, Segment::Text(_)));
        let last_calls = segments.drain(last_text.map_or(0, |at| at + 1)..);
        last_calls.for_each(|call| self.show_segment(call));
    }

    fn show_segment(&mut self, segment: Segment) {
        let update = match segment {
            _ if self.has_its_one_call() => return,
            Segment::Text(text) => Update::Block(Block::Text(text)),
            Segment::Begun(name) => {
                Update::Block(Block::Call(Call { id: random_id(""), name, ..Call::default() }))
            }
            Segment::Arguments(more) => Update::Arguments(more),
            Segment::Whole => {
                self.called = true;
                Update::CallEnded { whole: true }
            }
            Segment::Abandoned => Update::CallEnded { whole: false },
        };
        self.updates.push(update);
    }

    fn has_its_one_call(&self) -> bool {
        self.called && self.single_call
    }
}
