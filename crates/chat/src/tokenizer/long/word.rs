//! Byte-pair encoding of one long word, a window at a time. To SentencePiece a whole text is one
//! word.
//!
//! Why windows give the same tokens: a list of tokens is the encoding of its text exactly when
//! every pair of neighbours is the encoding of that pair's text, because the first merge across a
//! boundary would also happen between those two alone.
//!
//! So each window overlaps the last, and begins where one of the tokens so far begins. If the
//! window's first token is that same token, every pair of neighbours in the joined list has been
//! seen in a true encoding, and the list is one too. If not, the window is tried again from further
//! back.

use std::collections::HashMap;

use tokenizers::models::bpe::BPE;
use tokenizers::{Model, ModelWrapper, Result};

const WINDOW_BYTES: usize = 16 << 10;
/// How far a window first reaches back. No token is as long, so no window is itself a token.
const OVERLAP_BYTES: usize = 1 << 10;

struct WordToken {
    id: u32,
    /// The length of its text.
    bytes: u32,
}

/// The model, if `word` needs windows and the model treats a word's ends as it does its middle.
pub(super) fn windowed<'a>(model: &'a ModelWrapper, word: &str) -> Option<&'a BPE> {
    let ModelWrapper::BPE(bpe) = model else { return None };
    let affixes = [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix];
    let is_plain = affixes.into_iter().flatten().all(String::is_empty);
    (word.len() > WINDOW_BYTES && is_plain && bpe.dropout.unwrap_or(0.0) == 0.0).then_some(bpe)
}

/// Visits each token with its text. A token that holds only part of a character has none.
pub(super) fn encode(
    bpe: &BPE,
    word: &str,
    mut visit: impl FnMut(u32, Option<&str>) -> Result<()>,
) -> Result<()> {
    let word = without_unspellable(bpe, word)?;
    let mut start = 0;
    for WordToken { id, bytes } in encode_in_windows(bpe, &word)? {
        let end = start + bytes as usize;
        visit(id, word.get(start..end))?;
        start = end;
    }
    Ok(())
}

/// Drops the characters that have no token. A model without an unknown token skips those itself,
/// but then reports offsets as though they had never been there.
fn without_unspellable(bpe: &BPE, word: &str) -> Result<String> {
    let mut spellable = HashMap::new();
    let mut kept = String::with_capacity(word.len());
    for character in word.chars() {
        let is_spellable = match spellable.get(&character) {
            Some(&known) => known,
            None => {
                let tokens = bpe.tokenize(character.encode_utf8(&mut [0; 4]))?;
                *spellable.entry(character).or_insert(!tokens.is_empty())
            }
        };
        if is_spellable {
            kept.push(character);
        }
    }
    Ok(kept)
}

fn encode_in_windows(bpe: &BPE, word: &str) -> Result<Vec<WordToken>> {
    let mut tokens = Vec::<WordToken>::new();
    let mut done = 0;
    let mut overlap = OVERLAP_BYTES;
    while done < word.len() {
        // Steps back over whole tokens. Those before `kept` stay, and the rest are encoded again.
        let mut kept = tokens.len();
        let mut start = done;
        while kept > 0 && (done - start < overlap || !word.is_char_boundary(start)) {
            kept -= 1;
            start -= tokens[kept].bytes as usize;
        }
        // Going on at least as far as it went back keeps the whole work linear.
        let end = word.ceil_char_boundary(done + WINDOW_BYTES.max(done - start));
        let window = bpe.tokenize(&word[start..end])?;
        if kept > 0 && window.first().map(|token| token.id) != Some(tokens[kept].id) {
            overlap = 2 * (done - start);
            continue;
        }
        tokens.truncate(kept);
        for token in window {
            let (from, to) = token.offsets;
            tokens.push(WordToken { id: token.id, bytes: u32::try_from(to - from)? });
        }
        done = end;
        overlap = OVERLAP_BYTES;
    }
    Ok(tokens)
}
