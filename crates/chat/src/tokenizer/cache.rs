//! Remembers how the turns of recent prompts were tokenised.
//!
//! An agent sends its whole history with each request, and tokenising that again would take longer
//! than running what is new. No token spans the start of a control token, so a prompt can be cut
//! there and tokenised piece by piece.

use std::collections::HashMap;
use std::mem::take;
use std::sync::{Arc, Mutex, PoisonError};

use aho_corasick::AhoCorasick;
use tokenizers::AddedToken;

use crate::Error;
use crate::resources::TOKENIZER;

/// The size of each half of the cache: about two million tokens.
const HALF_BYTES: usize = 24 << 20;
/// What the map itself spends on an entry, roughly.
const ENTRY_BYTES: usize = 128;

/// A token of one piece of a prompt.
#[derive(Clone, Copy)]
pub(super) struct PieceToken {
    pub(super) id: u32,
    /// The byte of the piece at which it ends.
    pub(super) end: u32,
}

pub(super) type PieceTokens = Arc<[PieceToken]>;

/// The tokens of a whole text.
#[derive(Default)]
pub(crate) struct EncodedText {
    pub(crate) ids: Vec<u32>,
    /// The byte of the text at which each token ends.
    ends: Vec<usize>,
}

impl EncodedText {
    /// How many tokens lie wholly within the text's first `bytes`.
    pub(crate) fn count_within(&self, bytes: usize) -> usize {
        self.ends.iter().take_while(|&&end| end <= bytes).count()
    }
}

pub(super) struct TurnCache {
    /// Finds the control tokens before which a prompt may be cut.
    cuts: AhoCorasick,
    pieces: Mutex<CachedPieces>,
}

/// A cheap stand-in for least-recently-used eviction. Each piece that is used goes into `new`. When
/// that is full it replaces `old`, which drops the pieces that were not used in the meantime.
#[derive(Default)]
struct CachedPieces {
    new: HashMap<String, PieceTokens>,
    new_bytes: usize,
    old: HashMap<String, PieceTokens>,
}

impl TurnCache {
    pub(super) fn new(added: &[&AddedToken]) -> Result<Self, Error> {
        // A cut is safe before a token that matches whatever precedes it, and that changes nothing
        // before it. So its first character must not occur inside another added token.
        let inner_characters: String =
            added.iter().flat_map(|token| token.content.chars().skip(1)).collect();
        let stands_alone = |token: &AddedToken| {
            let first = token.content.chars().next();
            token.special
                && !(token.normalized || token.lstrip)
                && first.is_some_and(|first| {
                    !first.is_whitespace() && !inner_characters.contains(first)
                })
        };
        // A `single_word` token looks at its neighbours, which any cut might hide from it.
        let may_cut = !added.iter().any(|token| token.single_word);
        let cuts = added.iter().filter(|token| may_cut && stands_alone(token));
        let cuts = AhoCorasick::new(cuts.map(|token| &token.content));
        let cuts = cuts.map_err(|e| Error::resource(TOKENIZER, e))?;
        Ok(Self { cuts, pieces: Mutex::default() })
    }

    /// The tokens of `text`. Only the pieces that are not cached go to `encode_piece`.
    pub(super) fn encode(
        &self,
        text: &str,
        encode_piece: impl Fn(&str) -> Result<PieceTokens, Error>,
    ) -> Result<EncodedText, Error> {
        let mut encoded = EncodedText::default();
        let mut start = 0;
        let lock = || self.pieces.lock().unwrap_or_else(PoisonError::into_inner);
        for end in self.cuts.find_iter(text).map(|cut| cut.start()).chain([text.len()]) {
            let piece = &text[start..end];
            let known = lock().get(piece);
            let tokens = known.map_or_else(|| encode_piece(piece), Ok)?;
            lock().keep(piece, &tokens);
            encoded.ids.extend(tokens.iter().map(|token| token.id));
            encoded.ends.extend(tokens.iter().map(|token| start + token.end as usize));
            start = end;
        }
        Ok(encoded)
    }
}

impl CachedPieces {
    fn get(&self, piece: &str) -> Option<PieceTokens> {
        self.new.get(piece).or_else(|| self.old.get(piece)).cloned()
    }

    fn keep(&mut self, piece: &str, tokens: &PieceTokens) {
        let bytes = ENTRY_BYTES + piece.len() + size_of_val(&**tokens);
        if bytes > HALF_BYTES || self.new.contains_key(piece) {
            return;
        }
        if self.new_bytes + bytes > HALF_BYTES {
            self.old = take(&mut self.new);
            self.new_bytes = 0;
        }
        self.new_bytes += bytes;
        self.new.insert(piece.into(), tokens.clone());
    }
}
