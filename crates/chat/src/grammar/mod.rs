//! Constrained decoding: which tokens keep an answer within a grammar.

mod lark;

use std::fmt;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use crate::tools::{CALL_CLOSE, CALL_OPEN};
use crate::{CallStyle, Error, Phase, THINK_OPEN, Tokenizer, Tool};

/// What the text of an answer must be.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Format {
    /// Anything.
    #[default]
    Text,
    /// A JSON value.
    Json {
        /// The schema that it follows.
        schema: Value,
        /// A keyword that cannot be enforced is refused, where otherwise it is passed over.
        strict: bool,
    },
    /// A match of this regular expression.
    Regex(String),
    /// One of these.
    Choice(Vec<String>),
}

/// What an answer must be: text of some format, calls, or either.
#[derive(Clone, Copy, Debug)]
pub struct Constraint<'a> {
    /// `None` if the answer must be calls.
    pub format: Option<&'a Format>,
    /// The tools that may be called.
    pub tools: &'a [Tool],
    /// How calls are written.
    pub style: CallStyle,
}

/// Compiles grammars for one tokenizer.
pub struct Grammars {
    factory: ParserFactory,
    think_open: Option<u32>,
    line_breaks: Arc<[u32]>,
}

/// One answer's way through its grammar. Reasoning is not constrained.
pub struct Guide {
    matcher: Matcher,
    /// The token with which the model may open its reasoning.
    think_open: Option<u32>,
    line_breaks: Arc<[u32]>,
    /// How many more tokens of line breaks may follow the reasoning.
    breaks_left: usize,
}

impl Grammars {
    /// Indexes the vocabulary, which takes a moment.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        let (ids, ends) = (0..tokenizer.token_count() as u32, tokenizer.stop_ids());
        let &end = ends.first().ok_or(Error::Grammar("the model has no end token".into()))?;
        let word = |id| {
            let bytes = tokenizer.token_bytes(id);
            let call_tag = bytes == CALL_OPEN.as_bytes() || bytes == CALL_CLOSE.as_bytes();
            match tokenizer.shield().is_control(id) && !call_tag || ends.contains(&id) {
                true => [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat(),
                false => bytes.to_vec(),
            }
        };
        let words: Vec<_> = ids.clone().map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(ids.end, end), &words).with_eos_tokens(ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(failure)?;
        // Its messages would otherwise quote the output, and go to stderr.
        factory.quiet().limits_mut().verbose_errors = false;
        let line_breaks = ids.filter(|&id| matches!(tokenizer.token_bytes(id), b"\n" | b"\n\n"));
        Ok(Self {
            factory,
            think_open: tokenizer.added_id(THINK_OPEN),
            line_breaks: line_breaks.collect(),
        })
    }

    /// A guide for one answer. `thinking` is [the prompt's](crate::Prompt).
    pub fn guide(&self, constraint: Constraint<'_>, thinking: bool) -> Result<Guide, Error> {
        let compile = |loose| {
            let source = lark::grammar(constraint, loose)?;
            let parser = self.factory.create_parser(TopLevelGrammar::from_lark(source));
            let mut matcher = Matcher::new(Ok(parser.map_err(failure)?));
            matcher.compute_mask().map_err(failure)?;
            Ok::<_, Error>(matcher)
        };
        // Only a strict tool's schema has to be one that can be enforced.
        let has_loose_tools = constraint.tools.iter().any(|tool| !tool.strict);
        let matcher = match compile(false) {
            Err(_) if has_loose_tools => compile(true),
            compiled => compiled,
        }?;
        Ok(Guide {
            matcher,
            think_open: self.think_open.filter(|_| thinking),
            line_breaks: self.line_breaks.clone(),
            breaks_left: 0,
        })
    }
}

impl Guide {
    /// A bit for each token that may come next, or `None` if any may.
    pub fn allowed(&mut self, phase: Phase) -> Result<Option<Vec<u32>>, Error> {
        if phase == Phase::Reasoning {
            return Ok(None);
        }
        let mut mask = self.matcher.compute_mask_or_eos().map_err(failure)?;
        if let Some(open) = self.think_open.filter(|_| phase == Phase::Start) {
            mask.allow_token(open);
        }
        if self.breaks_left > 0 {
            self.line_breaks.iter().for_each(|&id| mask.allow_token(id));
        }
        Ok(Some(mask.as_slice().to_vec()))
    }

    /// Takes a token that was drawn in `phase`.
    pub fn push(&mut self, phase: Phase, id: u32) -> Result<(), Error> {
        let opens = self.think_open.take() == Some(id) && phase == Phase::Start;
        if phase == Phase::Reasoning || opens {
            self.breaks_left = 2;
        } else if self.breaks_left > 0 && self.line_breaks.contains(&id) {
            self.breaks_left -= 1;
        } else {
            self.breaks_left = 0;
            self.matcher.consume_token(id).map_err(failure)?;
        }
        Ok(())
    }
}

impl Clone for Guide {
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), line_breaks: self.line_breaks.clone(), ..*self }
    }
}

impl fmt::Debug for Grammars {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Grammars").finish_non_exhaustive()
    }
}

impl fmt::Debug for Guide {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Guide").finish_non_exhaustive()
    }
}

/// The lines after the first quote the generated grammar, which the user has never seen.
fn failure(error: impl fmt::Display) -> Error {
    Error::Grammar(error.to_string().lines().next().unwrap_or_default().into())
}
