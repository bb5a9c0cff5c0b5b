//! A reply as it is reported, piece by piece, and the pieces put together.

use std::time::Duration;

use ninfer_engine::Drafts;

#[derive(Debug)]
pub(crate) enum Update {
    /// It has left the queue.
    Started,
    /// This many of the prompt's tokens have been run.
    Prefilled(usize),
    /// It comes before the text that its token completes.
    LogProb(LogProb),
    /// More of the last block if that is text of the same kind, and otherwise a new one.
    Block(Block),
    /// More of the last block, which is a call.
    Arguments(String),
    CallEnded {
        whole: bool,
    },
    Ended(End),
}

#[derive(Clone, Debug)]
pub(crate) enum Block {
    Reasoning(String),
    Text(String),
    Call(Call),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Call {
    /// Each dialect puts its own prefix before this.
    pub(crate) id: String,
    pub(crate) name: String,
    /// A JSON object once the call is whole, and never before.
    pub(crate) arguments: String,
    /// Only in a stream can a call be left without this.
    pub(crate) whole: bool,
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

impl Block {
    /// Whether it is a call that has not ended, or was abandoned.
    pub(crate) fn is_partial(&self) -> bool {
        matches!(self, Self::Call(call) if !call.whole)
    }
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
    pub(crate) drafts: Drafts,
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
            (Update::Arguments(more), Some(Block::Call(call))) => call.arguments += more,
            (Update::CallEnded { whole }, Some(Block::Call(call))) => call.whole = *whole,
            _ => {}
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
