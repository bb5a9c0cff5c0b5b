//! Tokenises a long text to the library's own ids, in memory and time that follow its length.
//!
//! The library holds every word of a text at once, each with the origin of every byte, which takes
//! some 200 times the text. And when a run of a million like characters overflows its regex engine, it
//! takes all the rest for one word. Here the same stages pass plain strings along, a word at a time.

mod added;
mod normalizer;
mod pattern;
mod pre_tokenizer;
mod word;

use std::borrow::Cow;

use tokenizers::{Result, Token};

use super::{Tokenizer, shield};
use added::{AddedTokens, Part};
use normalizer::Normalizer;
use pre_tokenizer::PreTokenizer;

/// A text of up to this size goes to the library whole.
pub(super) const SHORT_BYTES: usize = 32 << 10;
/// The most that is given at once to a rare stage, which only the library can run.
const MOST_WHOLE_BYTES: usize = 2 << 20;

/// Whether the text went through the [shield](super::shield).
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Text {
    Plain,
    Shielded,
}

pub(super) struct Pipeline {
    /// Those that are looked for in the text as it was written.
    raw_tokens: AddedTokens,
    normalizer: Normalizer,
    normalized_tokens: AddedTokens,
    pre_tokenizer: PreTokenizer,
}

impl Pipeline {
    pub(super) fn new(library: &tokenizers::Tokenizer) -> Result<Self> {
        let normalizer = Normalizer::new(library.get_normalizer());
        let mut raw = Vec::new();
        let mut normalized = Vec::new();
        for (id, mut token) in library.get_added_tokens_decoder() {
            if token.normalized {
                token.content = normalizer.apply(&token.content)?.into_owned();
                normalized.push((id, token));
            } else {
                raw.push((id, token));
            }
        }
        Ok(Self {
            raw_tokens: AddedTokens::new(raw)?,
            normalizer,
            normalized_tokens: AddedTokens::new(normalized)?,
            pre_tokenizer: PreTokenizer::new(library.get_pre_tokenizer())?,
        })
    }

    /// The ids of `text`, without the start and end tokens that a document gets.
    pub(super) fn encode(&self, tokenizer: &Tokenizer, text: &str, kind: Text) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.raw_tokens.split(text, |part| {
            let (section, opens_text) = match part {
                Part::Token(id) => return push(&mut ids, id),
                Part::Text { text, is_first } => (self.normalizer.apply(text)?, is_first),
            };
            self.normalized_tokens.split(&section, |part| match part {
                Part::Token(id) => push(&mut ids, id),
                Part::Text { text, is_first } => {
                    let each_word = &mut |word: &str| encode_word(tokenizer, word, kind, &mut ids);
                    let text = without_marks(text, kind);
                    self.pre_tokenizer.split(&text, opens_text && is_first, each_word)
                }
            })
        })?;
        Ok(ids)
    }
}

fn push(ids: &mut Vec<u32>, id: u32) -> Result<()> {
    ids.push(id);
    Ok(())
}

fn without_marks(text: &str, kind: Text) -> Cow<'_, str> {
    let mut text = Cow::from(text);
    if kind == Text::Shielded && text.contains(shield::MARK) {
        text.to_mut().retain(shield::unmarked());
    }
    text
}

fn encode_word(tokenizer: &Tokenizer, word: &str, kind: Text, ids: &mut Vec<u32>) -> Result<()> {
    let model = tokenizer.inner.get_model();
    let encode_whole = |text: &str| -> Result<_> {
        check_whole(text, "model")?;
        let tokens: Vec<Token> = match kind {
            Text::Plain => tokenizers::Model::tokenize(model, text)?,
            Text::Shielded => tokenizer.plain_tokens(text)?,
        };
        Ok(tokens.into_iter().map(|token| token.id))
    };
    let Some(bpe) = word::windowed(model, word) else {
        ids.extend(encode_whole(word)?);
        return Ok(());
    };
    word::encode(bpe, word, |id, spelling| {
        match spelling {
            // A token's own text gives that token again, which is then spelled out.
            Some(text) if kind == Text::Shielded && tokenizer.shield.is_control(id) => {
                ids.extend(tokenizer.plain_tokens(text)?.iter().map(|token| token.id));
            }
            _ => ids.push(id),
        }
        Ok(())
    })
}

fn check_whole(text: &str, stage: &str) -> Result<()> {
    if text.len() <= MOST_WHOLE_BYTES {
        return Ok(());
    }
    let limit = MOST_WHOLE_BYTES >> 20;
    Err(format!("this tokenizer's {stage} takes at most {limit} MiB at once; shorten the text")
        .into())
}
