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

/// The size of each of the two generations: about two million tokens.
const GENERATION_BYTES: usize = 24 << 20;
/// What the map itself spends on an entry, roughly.
const ENTRY_BYTES: usize = 128;

/// Each token's id, and the byte at which it ends.
pub(super) type Tokens = Arc<[(u32, u32)]>;

pub(super) struct Memo {
    cuts: AhoCorasick,
    generations: Mutex<Generations>,
}

/// What is not used again during a whole generation is dropped.
#[derive(Default)]
struct Generations {
    new: HashMap<String, Tokens>,
    new_bytes: usize,
    old: HashMap<String, Tokens>,
}

impl Memo {
    pub(super) fn new(added: &[&AddedToken]) -> Result<Self, Error> {
        // Whether such a token matches never depends on the text before it, nor the reverse.
        let inner: String = added.iter().flat_map(|token| token.content.chars().skip(1)).collect();
        let stands_alone = |token: &&&AddedToken| {
            let first = token.content.chars().next();
            token.special
                && !(token.normalized || token.lstrip)
                && first.is_some_and(|first| !first.is_whitespace() && !inner.contains(first))
        };
        let looks_around = added.iter().any(|token| token.single_word);
        let cuts = added.iter().filter(|_| !looks_around).filter(stands_alone);
        let cuts = AhoCorasick::new(cuts.map(|token| &token.content));
        let cuts = cuts.map_err(|e| Error::resource(TOKENIZER, e))?;
        Ok(Self { cuts, generations: Mutex::default() })
    }

    /// The ids of `text`, and the byte at which each ends.
    pub(super) fn encode(
        &self,
        text: &str,
        encode_piece: impl Fn(&str) -> Result<Tokens, Error>,
    ) -> Result<(Vec<u32>, Vec<usize>), Error> {
        let (mut all, mut start) = <((Vec<_>, Vec<_>), usize)>::default();
        let lock = || self.generations.lock().unwrap_or_else(PoisonError::into_inner);
        for end in self.cuts.find_iter(text).map(|cut| cut.start()).chain([text.len()]) {
            let piece = &text[start..end];
            let known = lock().get(piece);
            let tokens = known.map_or_else(|| encode_piece(piece), Ok)?;
            lock().keep(piece, &tokens);
            all.extend(tokens.iter().map(|&(id, end)| (id, start + end as usize)));
            start = end;
        }
        Ok(all)
    }
}

impl Generations {
    fn get(&self, piece: &str) -> Option<Tokens> {
        self.new.get(piece).or_else(|| self.old.get(piece)).cloned()
    }

    fn keep(&mut self, piece: &str, tokens: &Tokens) {
        let bytes = ENTRY_BYTES + piece.len() + size_of_val(&**tokens);
        if bytes > GENERATION_BYTES || self.new.contains_key(piece) {
            return;
        }
        if self.new_bytes + bytes > GENERATION_BYTES {
            (self.old, self.new_bytes) = (take(&mut self.new), 0);
        }
        self.new_bytes += bytes;
        self.new.insert(piece.into(), tokens.clone());
    }
}
