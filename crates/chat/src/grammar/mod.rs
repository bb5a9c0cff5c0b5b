//! Constrained decoding: which tokens keep an answer within a grammar.
//!
//! Schemas are written out in llguidance's variant of Lark. Its own JSON compiler gets only strings
//! and numbers, since it fixes the order of an object's members and knows nothing of the XML style.

mod calls;
mod guide;
mod json;
mod keys;
mod keywords;
mod lark;
mod matcher;
mod members;
mod order;
mod repeats;
mod scalars;
mod size;
mod writer;
mod xml;

use std::fmt;
use std::sync::Arc;

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::Value;

use crate::tools::{CALL_CLOSE, CALL_OPEN};
use crate::{CallStyle, Error, THINK_OPEN, Tokenizer, Tool};
use calls::Calls;
pub use guide::Guide;
use lark::{Rules, either, literal};
use matcher::failure;
use repeats::KeyEnds;
use writer::{Rigour, Writer};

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
    factory: Arc<ParserFactory>,
    think_open: Option<u32>,
    line_breaks: Arc<[u32]>,
    key_ends: Arc<KeyEnds>,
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
        *factory.quiet().limits_mut() = matcher::limits();
        let line_breaks = ids.filter(|&id| matches!(tokenizer.token_bytes(id), b"\n" | b"\n\n"));
        Ok(Self {
            factory: Arc::new(factory),
            think_open: tokenizer.added_id(THINK_OPEN),
            line_breaks: line_breaks.collect(),
            key_ends: Arc::new(KeyEnds::new(environment.tok_trie())),
        })
    }

    /// A guide for one answer. `thinking` is [the prompt's](crate::RenderedChat).
    ///
    /// Beside free text, only strict tools are held to their schemas. Otherwise all are, and those
    /// that are not strict as far as their schemas can be enforced.
    pub fn guide(&self, constraint: Constraint<'_>, thinking: bool) -> Result<Guide, Error> {
        let Constraint { format, tools, style } = constraint;
        let is_free = format == Some(&Format::Text);
        let (start, calls) = matcher::on_deep_stack(|| {
            let start = (!is_free).then(|| self.start(format, !tools.is_empty()));
            let calls =
                (!tools.is_empty()).then(|| Calls::new(&self.factory, tools, style, !is_free));
            Ok((start.transpose()?, calls.transpose()?))
        })?;
        let schema = match format {
            Some(Format::Json { schema, .. }) => Some(schema),
            _ => None,
        };
        Ok(Guide::new(self, start, calls, schema, thinking))
    }

    /// The grammar of an answer in `format`, or of the tag that opens its first call.
    fn start(&self, format: Option<&Format>, may_call: bool) -> Result<Matcher, Error> {
        let compile = |rules: Rules, answer: Option<String>| {
            let call = may_call.then(calls::opening);
            let start = either(answer.into_iter().chain(call));
            let start = start.ok_or(Error::Grammar("it allows no answer".into()))?;
            matcher::compile(&self.factory, rules.source(&start)?)
        };
        let answer = match format {
            None | Some(Format::Text) => None,
            Some(Format::Regex(pattern)) => {
                size::check_bytes(pattern.len())?;
                Some(format!("/{}/", regex_to_lark(pattern, "dw")))
            }
            Some(Format::Choice(texts)) => {
                size::check_bytes(texts.iter().map(|text| text.len() + 3).sum())?;
                either(texts.iter().map(|text| literal(text)))
            }
            Some(Format::Json { schema, strict }) => {
                size::measure(schema)?;
                let attempt = |rigour| {
                    let mut writer = Writer::new(schema, rigour);
                    let answer = writer.json_answer()?;
                    Ok::<_, Error>(compile(writer.rules, Some(answer)))
                };
                return match attempt(if *strict { Rigour::Strict } else { Rigour::WellFormed })? {
                    Err(_) if !strict => attempt(Rigour::Outline)?,
                    compiled => compiled,
                };
            }
        };
        compile(Rules::default(), answer)
    }
}

impl fmt::Debug for Grammars {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Grammars").finish_non_exhaustive()
    }
}
