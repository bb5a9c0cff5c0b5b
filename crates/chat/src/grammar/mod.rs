//! Constrained decoding: which tokens keep an answer within a grammar.
//!
//! Schemas are written out in llguidance's dialect of Lark. Its own JSON Schema compiler gets only
//! strings, numbers and constants, since it fixes the order of an object's members and knows
//! nothing of the XML style.
//!
//! - Writing a grammar: `calls` and `json` start, `xml`, `members`, `order` and `scalars` write the
//!   parts, and `writer` and `lark` hold the result. `keywords` and `size` refuse schemas.
//! - Following one: `guide` makes the masks, from which `repeats` removes repeated keys.

mod calls;
mod drafts;
mod guide;
mod json;
mod json_keys;
mod keywords;
mod lark;
mod matcher;
mod members;
mod order;
mod repeats;
mod scalars;
mod size;
mod vocabulary;
mod writer;
mod xml;

use std::fmt;
use std::sync::Arc;

use llguidance::{Matcher, regex_to_lark};
use serde_json::Value;

use crate::{CallStyle, Error, Tokenizer, Tool};
use calls::CallGrammars;
pub use drafts::DraftGuide;
pub use guide::Guide;
use keywords::Strictness;
use lark::{LarkRules, either, literal};
use vocabulary::GrammarVocabulary;
use writer::GrammarWriter;

/// What the text of an answer must be.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum AnswerFormat {
    /// Anything.
    #[default]
    Text,
    /// A JSON value.
    Json {
        /// The schema that it follows.
        schema: Value,
        /// A keyword that cannot be enforced is refused, where otherwise it is ignored.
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
    pub format: Option<&'a AnswerFormat>,
    /// The tools that may be called.
    pub tools: &'a [Tool],
    /// How calls are written.
    pub style: CallStyle,
}

/// Compiles grammars for one tokenizer.
pub struct GrammarCompiler {
    vocabulary: Arc<GrammarVocabulary>,
}

impl GrammarCompiler {
    /// Indexes the vocabulary, which takes a moment.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        Ok(Self { vocabulary: Arc::new(GrammarVocabulary::new(tokenizer)?) })
    }

    /// A guide for one answer. `thinking` is [the prompt's](crate::RenderedChat).
    ///
    /// If the answer may be free text, only calls of strict tools are constrained. Otherwise all
    /// calls are, and those of other tools as far as their schemas can be enforced.
    pub fn guide(&self, constraint: Constraint<'_>, thinking: bool) -> Result<Guide, Error> {
        let Constraint { format, tools, style } = constraint;
        let is_free = format == Some(&AnswerFormat::Text);
        let (start, calls) = matcher::on_deep_stack(|| {
            let start = (!is_free).then(|| self.first_grammar(format, !tools.is_empty()));
            let calls = (!tools.is_empty())
                .then(|| CallGrammars::new(&self.vocabulary.factory, tools, style, !is_free));
            Ok((start.transpose()?, calls.transpose()?))
        })?;
        let schema = match format {
            Some(AnswerFormat::Json { schema, .. }) => Some(schema),
            _ => None,
        };
        Ok(Guide::new(self.vocabulary.clone(), start, calls, schema, thinking))
    }

    /// The grammar of an answer in `format`, or of the tag that opens its first call.
    fn first_grammar(
        &self,
        format: Option<&AnswerFormat>,
        may_call: bool,
    ) -> Result<Matcher, Error> {
        let compile = |rules: LarkRules, answer: Option<String>| {
            let call = may_call.then(calls::opening);
            let start = either(answer.into_iter().chain(call));
            let start = start.ok_or(Error::Grammar("it allows no answer".into()))?;
            matcher::compile(&self.vocabulary.factory, rules.source(&start)?)
        };
        let answer = match format {
            None | Some(AnswerFormat::Text) => None,
            Some(AnswerFormat::Regex(pattern)) => {
                size::check_bytes(pattern.len())?;
                Some(format!("/{}/", regex_to_lark(pattern, "dw")))
            }
            Some(AnswerFormat::Choice(texts)) => {
                // As in a JSON list, each choice has two quotes and a comma.
                size::check_bytes(texts.iter().map(|text| text.len() + 3).sum())?;
                either(texts.iter().map(|text| literal(text)))
            }
            Some(AnswerFormat::Json { schema, strict }) => {
                size::measure(schema)?;
                // The outer error refuses the schema. The inner one is llguidance's, which a
                // simpler grammar may avoid.
                let attempt = |strictness| -> Result<Result<Matcher, Error>, Error> {
                    let mut writer = GrammarWriter::new(schema, strictness);
                    let answer = writer.json_answer()?;
                    Ok(compile(writer.rules, Some(answer)))
                };
                if *strict {
                    return attempt(Strictness::Strict)?;
                }
                return attempt(Strictness::WellFormed)?.or_else(|_| attempt(Strictness::Outline)?);
            }
        };
        compile(LarkRules::default(), answer)
    }
}

impl fmt::Debug for GrammarCompiler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("GrammarCompiler").finish_non_exhaustive()
    }
}
