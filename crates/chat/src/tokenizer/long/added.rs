//! Finds the added tokens in a text.

use aho_corasick::{AhoCorasick, MatchKind};
use fancy_regex::Regex;
use tokenizers::{AddedToken, Result};

pub(super) enum Part<'a> {
    Token(u32),
    /// What lies between tokens; never empty.
    Text {
        text: &'a str,
        is_first: bool,
    },
}

pub(super) struct AddedTokens {
    /// In the order of the finder's patterns.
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

    /// Visits the parts of `text` in order.
    pub(super) fn split(
        &self,
        text: &str,
        mut visit: impl FnMut(Part<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut done = 0;
        for found in self.finder.find_iter(text) {
            let (id, token) = &self.tokens[found.pattern().as_usize()];
            if token.single_word && self.is_within_word(text, found.start(), found.end())? {
                continue;
            }
            // The token before may have taken this one's text with the white space that it strips.
            if token.lstrip && found.end() <= done {
                continue;
            }
            let before = &text[done.min(found.start())..found.start()];
            let before = if token.lstrip { before.trim_end() } else { before };
            if !before.is_empty() {
                visit(Part::Text { text: before, is_first: done == 0 })?;
            }
            visit(Part::Token(*id))?;
            done = match token.rstrip {
                true => text.len() - text[done.max(found.end())..].trim_start().len(),
                false => found.end(),
            };
        }
        if done < text.len() {
            visit(Part::Text { text: &text[done..], is_first: done == 0 })?;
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
