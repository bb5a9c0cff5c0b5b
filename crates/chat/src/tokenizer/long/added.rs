//! Finds the added tokens in a text.

use aho_corasick::{AhoCorasick, MatchKind};
use fancy_regex::Regex;
use tokenizers::{AddedToken, Result};

/// An added token, or the text around added tokens.
pub(super) enum TextFragment<'a> {
    Token(u32),
    /// What lies between tokens; never empty.
    Text {
        text: &'a str,
        /// Nothing comes before it.
        is_first: bool,
    },
}

pub(super) struct AddedTokens {
    /// Each with its id, in the order of the finder's patterns.
    tokens: Vec<(u32, AddedToken)>,
    finder: AhoCorasick,
    word_character: Regex,
}

impl AddedTokens {
    pub(super) fn new(mut tokens: Vec<(u32, AddedToken)>) -> Result<Self> {
        tokens.retain(|(_, token)| !token.content.is_empty());
        let spellings = tokens.iter().map(|(_, token)| &token.content);
        let finder =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings)?;
        Ok(Self { tokens, finder, word_character: Regex::new(r"\w")? })
    }

    /// Visits the fragments of `text` in order.
    pub(super) fn split(
        &self,
        text: &str,
        mut visit: impl FnMut(TextFragment<'_>) -> Result<()>,
    ) -> Result<()> {
        // How many bytes have been visited or stripped.
        let mut done = 0;
        for found in self.finder.find_iter(text) {
            let (id, token) = &self.tokens[found.pattern().as_usize()];
            if token.single_word && self.is_within_word(text, found.start(), found.end())? {
                continue;
            }
            // This token is white space that the one before it has already stripped.
            if token.lstrip && found.end() <= done {
                continue;
            }
            let before = &text[done.min(found.start())..found.start()];
            let before = if token.lstrip { before.trim_end() } else { before };
            if !before.is_empty() {
                visit(TextFragment::Text { text: before, is_first: done == 0 })?;
            }
            visit(TextFragment::Token(*id))?;
            done = if token.rstrip {
                text.len() - text[done.max(found.end())..].trim_start().len()
            } else {
                found.end()
            };
        }
        if done < text.len() {
            visit(TextFragment::Text { text: &text[done..], is_first: done == 0 })?;
        }
        Ok(())
    }

    fn is_within_word(&self, text: &str, start: usize, end: usize) -> Result<bool> {
        let before = text[..start].chars().next_back();
        let after = text[end..].chars().next();
        let neighbours: String = before.into_iter().chain(after).collect();
        Ok(self.word_character.is_match(&neighbours)?)
    }
}
