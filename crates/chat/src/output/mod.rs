//! Generated ids in, reasoning and answer out.

mod scanner;
mod sections;
mod utf8;

use std::mem::take;

use crate::{Error, THINK_CLOSE, THINK_OPEN, Tokenizer};
pub use sections::Phase;
use sections::Sections;
use utf8::Utf8Repair;

/// What Qwen's authors publish for ending reasoning early.
const CUT_OFF: &str = "\n\n Considering the limited time by the user, I have to give the solution based on the thinking directly now.\n</think>\n\n";

/// When the output ends, and how it is shown.
#[derive(Clone, Debug, Default)]
pub struct OutputOptions {
    /// Strings that end the output when they appear in the answer. They are not shown.
    pub stop: Vec<String>,
    /// The same, for reasoning.
    pub reasoning_stop: Vec<String>,
    /// Ids that end the output, besides the model's own.
    pub stop_ids: Vec<u32>,
    /// Puts everything in [`Delta::content`], with its tags and control tokens.
    pub raw: bool,
    /// The tokens of reasoning after which the model is made to answer.
    pub thinking_budget: Option<usize>,
}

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
    /// The stop string that did, if one did.
    pub stop_string: Option<String>,
}

/// One reply, as it is generated.
#[derive(Debug)]
pub struct OutputStream<'a> {
    tokenizer: &'a Tokenizer,
    stop_ids: Vec<u32>,
    /// The ids of `<think>` and `</think>`. A model that has them may also spell the tags out, when
    /// it quotes the user, and those are only text.
    tags: Option<(u32, u32)>,
    raw: bool,
    shows_special: bool,
    drop_first_space: bool,
    utf8: Utf8Repair,
    sections: Sections,
    /// The tokens of reasoning that are still allowed.
    budget_left: Option<usize>,
    cut_off: Vec<u32>,
    cut_off_done: usize,
}

impl<'a> OutputStream<'a> {
    /// A stream for the reply to a prompt; `in_reasoning` is [that prompt's](crate::RenderedChat).
    pub fn new(
        tokenizer: &'a Tokenizer,
        in_reasoning: bool,
        options: OutputOptions,
    ) -> Result<Self, Error> {
        let mut cut_off = Vec::new();
        if options.thinking_budget.is_some() {
            let (ids, _) = tokenizer.encode_shielded(CUT_OFF)?;
            // SentencePiece puts a space in front.
            cut_off.extend(ids.iter().skip_while(|&&id| tokenizer.token_bytes(id) == b" "));
        }
        check(&options, tokenizer.token_count()).map_err(Error::Options)?;
        let tags = tokenizer.added_id(THINK_OPEN).zip(tokenizer.added_id(THINK_CLOSE));
        Ok(Self {
            tokenizer,
            stop_ids: [tokenizer.stop_ids(), &options.stop_ids].concat(),
            tags,
            raw: options.raw,
            shows_special: options.raw,
            drop_first_space: tokenizer.pads_first_word() && !options.raw,
            utf8: Utf8Repair::default(),
            budget_left: options.thinking_budget,
            sections: Sections::new(in_reasoning, tags.is_none(), options),
            cut_off,
            cut_off_done: 0,
        })
    }

    /// Shows control tokens or leaves them out. Unless this is called, only raw output shows them.
    pub fn show_special_tokens(&mut self, shown: bool) {
        self.shows_special = shown;
    }

    /// Takes the next generated token.
    pub fn push(&mut self, id: u32) -> Delta {
        if !self.sections.ready.stopped {
            self.count();
            self.read(id);
        }
        self.take_ready()
    }

    /// Where the next token falls.
    pub fn phase(&self) -> Phase {
        self.sections.current
    }

    /// The tokens that must come next, because reasoning has used up its budget; usually none.
    /// The caller feeds them to the model in place of sampled ones, and pushes them like any other.
    pub fn forced_tokens(&self) -> &[u32] {
        let due = self.budget_left == Some(0)
            && (self.sections.current == Phase::Reasoning || self.cut_off_done > 0)
            && !self.sections.ready.stopped;
        if due { &self.cut_off[self.cut_off_done..] } else { &[] }
    }

    /// How many tokens are forced once the thinking budget is spent; zero without a budget.
    pub fn cut_off_tokens(&self) -> usize {
        self.cut_off.len()
    }

    /// Ends the output, and gives the text that was held back in case more followed.
    pub fn finish(mut self) -> Delta {
        self.flush();
        self.take_ready()
    }

    fn count(&mut self) {
        if !self.forced_tokens().is_empty() {
            self.cut_off_done += 1;
        } else if self.sections.current == Phase::Reasoning {
            self.budget_left = self.budget_left.map(|left| left.saturating_sub(1));
        }
    }

    fn read(&mut self, id: u32) {
        let mut bytes = self.tokenizer.token_bytes(id);
        if take(&mut self.drop_first_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        match (self.sections.current, self.tags) {
            _ if self.stop_ids.contains(&id) => {
                if self.raw {
                    self.sections.push(&self.utf8.push(bytes));
                }
                self.flush();
                self.sections.ready.stopped = true;
            }
            (Phase::Start, Some((open, _))) if id == open => {
                self.sections.open();
                self.sections.push(&self.utf8.flush());
            }
            (Phase::Reasoning, Some((_, close))) if id == close => {
                self.sections.push(&self.utf8.flush());
                self.sections.close();
            }
            _ if self.tokenizer.is_special(id) && !self.shows_special => {}
            _ => self.sections.push(&self.utf8.push(bytes)),
        }
    }

    fn flush(&mut self) {
        self.sections.push(&self.utf8.flush());
        self.sections.flush();
    }

    fn take_ready(&mut self) -> Delta {
        let Delta { reasoning, content, stopped, stop_string } = &mut self.sections.ready;
        let stop_string = stop_string.clone();
        Delta { reasoning: take(reasoning), content: take(content), stopped: *stopped, stop_string }
    }
}

fn check(options: &OutputOptions, token_count: usize) -> Result<(), String> {
    if options.stop.iter().chain(&options.reasoning_stop).any(String::is_empty) {
        return Err("a stop string may not be empty".into());
    }
    if let Some(id) = options.stop_ids.iter().find(|&&id| id as usize >= token_count) {
        return Err(format!("stop token {id} does not exist; ids are below {token_count}"));
    }
    if options.thinking_budget == Some(0) {
        return Err("the thinking budget must be positive; use --no-thinking for none".into());
    }
    Ok(())
}
