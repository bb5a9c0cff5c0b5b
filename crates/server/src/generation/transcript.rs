//! A reply as it is reported, piece by piece, and the pieces put together.

use std::sync::Arc;
use std::time::Duration;

use ninfer_chat::Tokenizer;
use ninfer_engine::{Drafts, LogProbs};

use super::{Plan, Tokens};

#[derive(Debug)]
pub(crate) enum Update {
    /// It has left the queue.
    Started,
    /// This many of the prompt's tokens have been run.
    Prefilled(usize),
    /// For more of the prompt's tokens, from the second on.
    PromptLogProbs(Vec<LogProbs>),
    /// A generated token. It comes before the text that the token completes.
    LogProb(u32, LogProbs),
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

#[derive(Debug)]
pub(crate) struct Transcript {
    tokenizer: Arc<Tokenizer>,
    pub(crate) prompt: Arc<Tokens>,
    pub(crate) prompt_log_probs: Vec<LogProbs>,
    /// Neighbouring text of one kind is joined.
    pub(crate) blocks: Vec<Block>,
    pub(crate) log_probs: Vec<(u32, LogProbs)>,
    pub(crate) tally: Tally,
    pub(crate) end: Option<End>,
}

impl Transcript {
    pub(crate) fn new(tokenizer: &Arc<Tokenizer>, plan: &Plan) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            prompt: plan.prompt.clone(),
            prompt_log_probs: Vec::new(),
            blocks: Vec::new(),
            log_probs: Vec::new(),
            tally: Tally::default(),
            end: None,
        }
    }

    /// A token's bytes, which need not be whole UTF-8.
    pub(crate) fn spelling(&self, token: u32) -> &[u8] {
        self.tokenizer.token_bytes(token)
    }

    pub(crate) fn has_log_probs(&self) -> bool {
        !(self.log_probs.is_empty() && self.prompt_log_probs.is_empty())
    }

    pub(crate) fn absorb(&mut self, update: &Update, tally: Tally) {
        self.tally = tally;
        match (update, self.blocks.last_mut()) {
            (Update::Block(Block::Reasoning(more)), Some(Block::Reasoning(text)))
            | (Update::Block(Block::Text(more)), Some(Block::Text(text))) => *text += more,
            (Update::Block(block), _) => self.blocks.push(block.clone()),
            (Update::PromptLogProbs(more), _) => self.prompt_log_probs.extend_from_slice(more),
            (Update::LogProb(token, odds), _) => self.log_probs.push((*token, odds.clone())),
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
