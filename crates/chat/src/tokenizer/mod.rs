//! Text to ids, and ids to bytes.

mod config;
mod generation;
mod long;
mod memo;
pub(crate) mod shield;
mod spelling;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::OnceLock;

use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

pub use generation::SamplingDefaults;
use long::{Pipeline, SHORT_BYTES, Text};
use memo::Memo;
use shield::Shield;
use spelling::Spellings;

use crate::resources::{TOKENIZER, without_bom};
use crate::tools::{CALL_CLOSE, CALL_OPEN};
use crate::{Error, Resources};

/// A model's tokenizer, with the stop ids and sampling defaults that came beside it.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    spellings: Spellings,
    shield: Shield,
    memo: Memo,
    /// Made for the first long text, since most runs have none.
    long: OnceLock<Result<Pipeline, String>>,
    /// `bos_token`, `eos_token` and the like, for templates.
    named_tokens: BTreeMap<String, String>,
    stop_ids: Vec<u32>,
    sampling_defaults: SamplingDefaults,
}

impl Tokenizer {
    /// Builds the tokenizer of `tokenizer.json`, completed by the other files.
    pub fn new(resources: &Resources) -> Result<Self, Error> {
        let source = resources.get(TOKENIZER).ok_or(Error::NoTokenizer)?;
        let mut inner = parse(without_bom(source)).map_err(|e| Error::resource(TOKENIZER, e))?;
        let config = config::Config::read(resources)?;
        let named_tokens = config.named_tokens();
        config.add_tokens(&mut inner)?;
        let spellings = Spellings::new(&inner)?;
        let added = inner.get_added_tokens_decoder();
        Ok(Self {
            shield: Shield::new(&added)?,
            memo: Memo::new(&added.values().collect::<Vec<_>>())?,
            stop_ids: config.stop_ids(&inner, spellings.count()),
            sampling_defaults: config.sampling_defaults(),
            long: OnceLock::new(),
            inner,
            spellings,
            named_tokens,
        })
    }

    /// One more than the highest id. Rows of the model's head from here on must not be sampled.
    pub fn token_count(&self) -> usize {
        self.spellings.count()
    }

    /// The ids that end a turn, in rising order.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// What `generation_config.json` recommends.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.sampling_defaults
    }

    /// Tokenises a document as transformers' `tokenizer(text)` does: with the model's start token
    /// if it has one, and with control-token spellings taken as those tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        let encode = || {
            if text.len() <= SHORT_BYTES {
                return Ok(self.inner.encode_fast(text, true)?.get_ids().to_vec());
            }
            self.frame(self.encode_long(text, Text::Plain)?)
        };
        encode().map_err(|e| Error::Encode(e.to_string()))
    }

    fn encode_long(&self, text: &str, kind: Text) -> tokenizers::Result<Vec<u32>> {
        let pipeline =
            self.long.get_or_init(|| Pipeline::new(&self.inner).map_err(|e| e.to_string()));
        pipeline.as_ref().map_err(String::as_str)?.encode(self, text, kind)
    }

    /// Adds a document's start and end tokens, which the library puts around a stand-in for `ids`.
    fn frame(&self, ids: Vec<u32>) -> tokenizers::Result<Vec<u32>> {
        const STAND_IN: u32 = u32::MAX;
        let body = Encoding::from_tokens(vec![Token::new(STAND_IN, String::new(), (0, 0))], 0);
        let framed = self.inner.post_process(body, None, true)?;
        let around: Vec<_> = framed.get_ids().split(|&id| id == STAND_IN).collect();
        Ok(around.join(ids.as_slice()))
    }

    /// Refuses a text that is far past `limit` tokens, at a cost that follows the limit and not the
    /// text. A text that passes may still be somewhat too long.
    pub fn check_length(&self, text: &str, limit: usize) -> Result<(), Error> {
        /// Long enough to take the quicker path.
        const PIECE_BYTES: usize = 2 * SHORT_BYTES;
        /// More tokens than a cut in the middle of a word can add.
        const CUT_TOKENS: usize = 64;
        /// Past this, even a large limit is worth checking first.
        const MOST_UNCHECKED_BYTES: usize = 2 << 20;
        if text.len() <= limit.saturating_mul(8).min(MOST_UNCHECKED_BYTES) {
            return Ok(());
        }
        let (mut read, mut tokens, mut slack) = (0, 0, 0);
        loop {
            let end = text.ceil_char_boundary(read + PIECE_BYTES);
            if end == text.len() {
                return Ok(());
            }
            tokens += self.encode(&text[read..end])?.len();
            (read, slack) = (end, slack + CUT_TOKENS);
            if tokens > limit + slack {
                return Err(Error::TooLong(tokens * text.len() / read));
            }
        }
    }

    /// The token that opens a tool call, if the vocabulary has one.
    pub fn call_token(&self) -> Option<u32> {
        self.added_id(CALL_OPEN)
    }

    /// What a token spells, which need not be whole UTF-8. Empty for an id that is no token.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.spellings.bytes(id)
    }

    /// Tokenises a template's output, in which users' text went through [`Self::shield`].
    /// Gives the ids, and the byte of `text` at which each ends.
    pub(crate) fn encode_shielded(&self, text: &str) -> Result<(Vec<u32>, Vec<usize>), Error> {
        self.memo.encode(text, |piece| self.encode_piece(piece))
    }

    fn encode_piece(&self, text: &str) -> Result<memo::Tokens, Error> {
        if text.len() > SHORT_BYTES {
            return self.encode_long_piece(text);
        }
        let encode = || {
            let added = self.inner.get_added_vocabulary();
            let mut pieces = added.extract_and_normalize(self.inner.get_normalizer(), text);
            // The control tokens are now cut out, so the marks have done their work.
            pieces.normalize(|piece| {
                if piece.get().contains(shield::MARK) {
                    piece.filter(shield::unmarked());
                }
                Ok(())
            })?;
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| self.plain_tokens(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        };
        let encoding = encode().map_err(|e| Error::Encode(e.to_string()))?;
        let ends = encoding.get_offsets().iter().map(|&(_, end)| end as u32);
        Ok(encoding.get_ids().iter().copied().zip(ends).collect())
    }

    /// The tokens' ends are counted back from the text's, so they are right where a prompt's history
    /// ends. Before any text that normalising shortened they are late, which only shortens a prefix.
    fn encode_long_piece(&self, text: &str) -> Result<memo::Tokens, Error> {
        let ids =
            self.encode_long(text, Text::Shielded).map_err(|e| Error::Encode(e.to_string()))?;
        let mut later: usize = ids.iter().map(|&id| self.token_bytes(id).len()).sum();
        let with_end = |id| {
            later -= self.token_bytes(id).len();
            (id, text.len().saturating_sub(later) as u32)
        };
        Ok(ids.into_iter().map(with_end).collect())
    }

    /// Some vocabularies can reach a control token by merging; such a one is spelled out instead.
    fn plain_tokens(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.inner.get_model();
        let mut plain = Vec::new();
        for token in model.tokenize(text)? {
            let (start, end) = token.offsets;
            if !self.shield.is_control(token.id) || text.get(start..end) != Some(&token.value) {
                plain.push(token);
                continue;
            }
            for letter in token.value.chars() {
                let letters = model.tokenize(letter.encode_utf8(&mut [0; 4]))?;
                plain.extend(letters.into_iter().map(|t| Token::new(t.id, t.value, token.offsets)));
            }
        }
        Ok(plain)
    }

    pub(crate) fn shield(&self) -> &Shield {
        &self.shield
    }

    pub(crate) fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.named_tokens
    }

    /// The id of an added token.
    pub(crate) fn added_id(&self, spelling: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(spelling).copied()
    }

    /// Whether decoding leaves the token out. The tags of a call stay, to be parsed.
    pub(crate) fn is_special(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| {
            token.special && ![CALL_OPEN, CALL_CLOSE].contains(&&*token.content)
        })
    }

    /// SentencePiece puts a space before a text's first word, which is no part of the text.
    pub(crate) fn pads_first_word(&self) -> bool {
        self.spellings.pads_first_word
    }
}

fn parse(source: &[u8]) -> tokenizers::Result<tokenizers::Tokenizer> {
    // The library panics on bad syntax in the decoder, and on some inconsistent vocabularies.
    #[derive(serde::Deserialize)]
    struct Syntax {
        #[serde(rename = "decoder")]
        _decoder: Option<serde_json::Value>,
    }
    serde_json::from_slice::<Syntax>(source)?;
    let parsed = std::panic::catch_unwind(|| tokenizers::Tokenizer::from_bytes(source));
    let mut tokenizer = parsed.map_err(|_| "its parts do not agree")??;
    // Training scripts leave these in the file.
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.token_count()).finish_non_exhaustive()
    }
}
