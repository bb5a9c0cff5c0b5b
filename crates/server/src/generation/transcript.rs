//! A reply as it is reported, piece by piece, and the pieces put together.

use std::time::Duration;

use serde_json::Value;

#[derive(Debug)]
pub(crate) enum Update {
    /// It has left the queue.
    Started,
    /// This many of the prompt's tokens have been run.
    Prefilled(usize),
    /// It comes before the text that its token completes.
    LogProb(LogProb),
    Block(Block),
    Ended(End),
}

#[derive(Clone, Debug)]
pub(crate) enum Block {
    Reasoning(String),
    Text(String),
    Call(Call),
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// Each dialect puts its own prefix before this.
    pub(crate) id: String,
    pub(crate) name: String,
    /// An object.
    pub(crate) arguments: Value,
}

#[derive(Clone, Debug)]
pub(crate) struct LogProb {
    pub(crate) drawn: TokenOdds,
    pub(crate) top: Vec<TokenOdds>,
}

#[derive(Clone, Debug)]
pub(crate) struct TokenOdds {
    pub(crate) bytes: Vec<u8>,
    pub(crate) log_prob: f32,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Turn,
    Calls,
    StopString(String),
    MaxTokens,
    Context,
}

impl End {
    pub(crate) fn is_cut(&self) -> bool {
        matches!(self, Self::MaxTokens | Self::Context)
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Turn | Self::StopString(_) => "stop",
            Self::Calls => "tool_calls",
            Self::MaxTokens | Self::Context => "length",
        }
    }
}

/// A reply's counts and times so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) prompt: usize,
    /// The part of `prompt` that came from the cache.
    pub(crate) cached: usize,
    pub(crate) generated: usize,
    /// The part of `generated` that is reasoning.
    pub(crate) reasoning: usize,
    /// From leaving the queue to the first token.
    pub(crate) prefill: Duration,
    /// From the first token on.
    pub(crate) decode: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Transcript {
    /// Neighbouring text of one kind is joined.
    pub(crate) blocks: Vec<Block>,
    pub(crate) log_probs: Vec<LogProb>,
    pub(crate) tally: Tally,
    pub(crate) end: Option<End>,
}

impl Transcript {
    pub(crate) fn absorb(&mut self, update: &Update, tally: Tally) {
        self.tally = tally;
        match (update, self.blocks.last_mut()) {
            (Update::Block(Block::Reasoning(more)), Some(Block::Reasoning(text)))
            | (Update::Block(Block::Text(more)), Some(Block::Text(text))) => *text += more,
            (Update::Block(block), _) => self.blocks.push(block.clone()),
            (Update::LogProb(log_prob), _) => self.log_probs.push(log_prob.clone()),
            (Update::Ended(end), _) => self.end = Some(end.clone()),
            (Update::Started | Update::Prefilled(_), _) => {}
        }
    }

    pub(crate) fn reasoning(&self) -> Option<&str> {
        if let Some(Block::Reasoning(text)) = self.blocks.first() { Some(text) } else { None }
    }

    pub(crate) fn text(&self) -> String {
        let texts = self.blocks.iter().filter_map(|block| match block {
            Block::Text(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    pub(crate) fn calls(&self) -> impl Iterator<Item = &Call> {
        self.blocks.iter().filter_map(|block| match block {
            Block::Call(call) => Some(call),
            _ => None,
        })
    }
}
