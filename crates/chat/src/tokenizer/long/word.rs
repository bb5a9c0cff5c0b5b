//! Byte-pair encoding of one long word, a window at a time. To SentencePiece a whole text is one word.
//!
//! A list of tokens is the encoding of its text exactly when each two neighbours are the encoding of
//! theirs: the first merge across a boundary would also happen between those two alone. So let a window
//! begin where one of the tokens so far begins. If the window's first token is that same token, every
//! pair of neighbours in the joined list has been seen in a true encoding, and the list is one too.

use std::collections::HashMap;

use tokenizers::models::bpe::BPE;
use tokenizers::{Model, ModelWrapper, Result};

const WINDOW_BYTES: usize = 16 << 10;
/// How far a window first reaches back. No token is as long, so no window is itself a token.
const OVERLAP_BYTES: usize = 1 << 10;

struct Piece {
    id: u32,
    bytes: u32,
}

/// The model, if `word` needs windows and the model treats a word's ends as it does its middle.
pub(super) fn windowed<'a>(model: &'a ModelWrapper, word: &str) -> Option<&'a BPE> {
    let ModelWrapper::BPE(bpe) = model else { return None };
    let affixes = [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix];
    let is_plain = affixes.into_iter().flatten().all(String::is_empty);
    (word.len() > WINDOW_BYTES && is_plain && bpe.dropout.unwrap_or(0.0) == 0.0).then_some(bpe)
}

/// Visits each token with its text, which one byte of a longer character does not have.
pub(super) fn encode(
    bpe: &BPE,
    word: &str,
    mut visit: impl FnMut(u32, Option<&str>) -> Result<()>,
) -> Result<()> {
    let word = without_unspellable(bpe, word)?;
    let mut start = 0;
    for Piece { id, bytes } in pieces(bpe, &word)? {
        let end = start + bytes as usize;
        visit(id, word.get(start..end))?;
        start = end;
    }
    Ok(())
}

/// A model with no token for the unknown skips what it cannot spell, and counts offsets without it.
fn without_unspellable(bpe: &BPE, word: &str) -> Result<String> {
    let mut spellable = HashMap::new();
    let mut kept = String::with_capacity(word.len());
    for letter in word.chars() {
        let is_spellable = match spellable.get(&letter) {
            Some(&known) => known,
            None => {
                let tokens = bpe.tokenize(letter.encode_utf8(&mut [0; 4]))?;
                *spellable.entry(letter).or_insert(!tokens.is_empty())
            }
        };
        if is_spellable {
            kept.push(letter);
        }
    }
    Ok(kept)
}

fn pieces(bpe: &BPE, word: &str) -> Result<Vec<Piece>> {
    let mut pieces = Vec::<Piece>::new();
    let mut done = 0;
    let mut overlap = OVERLAP_BYTES;
    while done < word.len() {
        let mut kept = pieces.len();
        let mut start = done;
        while kept > 0 && (done - start < overlap || !word.is_char_boundary(start)) {
            kept -= 1;
            start -= pieces[kept].bytes as usize;
        }
        // Going on at least as far as it went back keeps the whole work linear.
        let end = word.ceil_char_boundary(done + WINDOW_BYTES.max(done - start));
        let window = bpe.tokenize(&word[start..end])?;
        if kept > 0 && window.first().map(|token| token.id) != Some(pieces[kept].id) {
            overlap = 2 * (done - start);
            continue;
        }
        pieces.truncate(kept);
        for token in window {
            let (from, to) = token.offsets;
            pieces.push(Piece { id: token.id, bytes: u32::try_from(to - from)? });
        }
        done = end;
        overlap = OVERLAP_BYTES;
    }
    Ok(pieces)
}
