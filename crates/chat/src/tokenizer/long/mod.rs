//! Tokenises a long text to the ids that the `tokenizers` library gives, in memory and time
//! proportional to its length.
//!
//! The library holds every word of a text at once, each with the origin of every byte, which takes
//! some 200 times the text. And when a run of a million like characters overflows its regex engine,
//! it takes all the rest for one word. Here the same stages pass plain strings along, a word at a
//! time.

mod added;
mod limit;
mod normalizer;
mod pattern;
mod pre_tokenizer;
mod word;

use std::borrow::Cow;

use tokenizers::{Model, ModelWrapper, Result};

use super::shield::{self, Shield};
use added::{AddedTokens, TextFragment};
use limit::check_library_input;
use normalizer::Normalizer;
use pre_tokenizer::PreTokenizer;

/// A text of up to this size goes to the library whole.
pub(super) const SHORT_BYTES: usize = 32 << 10;

/// The library's stages, in the order in which they run.
pub(super) struct LongTextEncoder {
    /// The added tokens that are looked for before normalising.
    raw_tokens: AddedTokens,
    normalizer: Normalizer,
    normalized_tokens: AddedTokens,
    pre_tokenizer: PreTokenizer,
}

impl LongTextEncoder {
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

    /// The ids of `text`, without the start and end tokens that a document gets. `shield` is given
    /// if the text went through it.
    pub(super) fn encode(
        &self,
        model: &ModelWrapper,
        text: &str,
        shield: Option<&Shield>,
    ) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.raw_tokens.split(text, |fragment| match fragment {
            TextFragment::Token(id) => {
                ids.push(id);
                Ok(())
            }
            TextFragment::Text { text, is_first } => {
                self.encode_section(model, text, is_first, shield, &mut ids)
            }
        })?;
        Ok(ids)
    }

    /// Encodes what lies between two raw tokens. `opens_text` says that nothing comes before it.
    fn encode_section(
        &self,
        model: &ModelWrapper,
        section: &str,
        opens_text: bool,
        shield: Option<&Shield>,
        ids: &mut Vec<u32>,
    ) -> Result<()> {
        let section = self.normalizer.apply(section)?;
        self.normalized_tokens.split(&section, |fragment| match fragment {
            TextFragment::Token(id) => {
                ids.push(id);
                Ok(())
            }
            TextFragment::Text { text, is_first } => {
                let mut text = Cow::from(text);
                if shield.is_some() && text.contains(shield::MARK) {
                    text.to_mut().retain(shield::unmarked());
                }
                let each_word = &mut |word: &str| encode_word(model, word, shield, ids);
                self.pre_tokenizer.split(&text, opens_text && is_first, each_word)
            }
        })
    }
}

fn encode_word(
    model: &ModelWrapper,
    word: &str,
    shield: Option<&Shield>,
    ids: &mut Vec<u32>,
) -> Result<()> {
    let Some(bpe) = word::windowed(model, word) else {
        check_library_input(word, "model")?;
        let tokens = match shield {
            Some(shield) => shield.tokenize_as_text(model, word)?,
            None => model.tokenize(word)?,
        };
        ids.extend(tokens.iter().map(|token| token.id));
        return Ok(());
    };
    word::encode(bpe, word, |id, spelling| {
        match (shield, spelling) {
            // Merges have reached a control token, which the shield replaces by its characters.
            (Some(shield), Some(text)) if shield.is_control(id) => {
                ids.extend(shield.tokenize_as_text(model, text)?.iter().map(|token| token.id));
            }
            _ => ids.push(id),
        }
        Ok(())
    })
}
