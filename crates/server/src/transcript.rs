//! A reply's updates, put together.

use std::sync::Arc;

use ninfer_chat::Tokenizer;
use ninfer_engine::Logprobs;
use ninfer_generation::{FinishReason, GeneratedCall, ReplyBlock, Update, Usage};
use ninfer_program::Prompt;

/// All that one reply has produced so far.
#[derive(Debug)]
pub(crate) struct Transcript {
    tokenizer: Arc<Tokenizer>,
    /// For Completions to echo. One with pictures is left empty, so that a slow client does not keep
    /// them in memory.
    pub(crate) prompt: Arc<Prompt>,
    pub(crate) prompt_logprobs: Vec<Logprobs>,
    /// Neighbouring text of one kind is joined.
    pub(crate) blocks: Vec<ReplyBlock>,
    pub(crate) logprobs: Vec<(u32, Logprobs)>,
    pub(crate) usage: Usage,
    pub(crate) finish_reason: Option<FinishReason>,
}

impl Transcript {
    pub(crate) fn new(tokenizer: &Arc<Tokenizer>, prompt: &Arc<Prompt>) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            prompt: if prompt.pictures.is_empty() { prompt.clone() } else { Arc::default() },
            prompt_logprobs: Vec::new(),
            blocks: Vec::new(),
            logprobs: Vec::new(),
            usage: Usage::default(),
            finish_reason: None,
        }
    }

    /// A token's bytes, which need not be whole UTF-8.
    pub(crate) fn token_bytes(&self, token: u32) -> &[u8] {
        self.tokenizer.token_bytes(token)
    }

    pub(crate) fn has_logprobs(&self) -> bool {
        !(self.logprobs.is_empty() && self.prompt_logprobs.is_empty())
    }

    pub(crate) fn apply(&mut self, update: &Update, usage: Usage) {
        self.usage = usage;
        match (update, self.blocks.last_mut()) {
            (Update::Block(ReplyBlock::Reasoning(more)), Some(ReplyBlock::Reasoning(text)))
            | (Update::Block(ReplyBlock::Text(more)), Some(ReplyBlock::Text(text))) => {
                *text += more;
            }
            (Update::Block(block), _) => self.blocks.push(block.clone()),
            (Update::PromptLogprobs(more), _) => self.prompt_logprobs.extend_from_slice(more),
            (Update::Logprobs(token, logprobs), _) => {
                self.logprobs.push((*token, logprobs.clone()));
            }
            (Update::Finished(reason), _) => self.finish_reason = Some(reason.clone()),
            (Update::Arguments(more), Some(ReplyBlock::Call(call))) => call.arguments += more,
            (Update::CallEnded { whole }, Some(ReplyBlock::Call(call))) => call.whole = *whole,
            _ => {}
        }
    }

    pub(crate) fn reasoning(&self) -> Option<&str> {
        if let Some(ReplyBlock::Reasoning(text)) = self.blocks.first() { Some(text) } else { None }
    }

    pub(crate) fn text(&self) -> String {
        let texts = self.blocks.iter().filter_map(|block| match block {
            ReplyBlock::Text(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    pub(crate) fn calls(&self) -> impl Iterator<Item = &GeneratedCall> {
        self.blocks.iter().filter_map(|block| match block {
            ReplyBlock::Call(call) => Some(call),
            _ => None,
        })
    }
}
