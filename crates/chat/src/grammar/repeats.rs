//! Keeps an object from having a key twice.
//!
//! A grammar counts the keys that a schema declares, but cannot remember those that a model makes up.
//! So the tokens that would repeat one are taken out of its mask.

use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokTrie};
use serde_json::Value;

use super::keys::JsonKeys;
use crate::CallStream;

/// How many questions the grammar is asked for one mask, in the search for dead ends.
const MOST_PROBES: usize = 32_000;

/// The tokens that can end a key.
pub(super) struct KeyEnds {
    /// Those with a `"`, each with how many it has.
    json: Vec<(u32, usize)>,
    /// Those with a `>`.
    xml: Vec<u32>,
}

impl KeyEnds {
    pub(super) fn new(trie: &TokTrie) -> Self {
        let ids = 0..trie.vocab_size() as u32;
        let quotes = |id| (id, trie.token(id).iter().filter(|&&byte| byte == b'"').count());
        Self {
            json: ids.clone().map(quotes).filter(|&(_, quotes)| quotes > 0).collect(),
            xml: ids.filter(|&id| trie.token(id).contains(&b'>')).collect(),
        }
    }
}

/// Whether some object in `schema` may have too few keys to choose from for a used one to be
/// made into a new one.
pub(super) fn limits_keys(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(limits_keys),
        Value::Object(members) => members.iter().any(|(key, value)| {
            key == "propertyNames" || key == "patternProperties" || limits_keys(value)
        }),
        _ => false,
    }
}

/// The keys that an answer has used so far.
pub(super) struct Used<'a> {
    pub(super) trie: &'a TokTrie,
    pub(super) json: Option<&'a JsonKeys>,
    /// The parser, if it is within a call that is held.
    pub(super) call: Option<&'a CallStream>,
    /// The beginning of a character, which neither has read yet.
    pub(super) unread: &'a [u8],
}

impl Used<'_> {
    /// Bans the tokens that end a used key.
    pub(super) fn ban_repeats(&self, mask: &mut SimpleVob, ends: &KeyEnds) {
        let least = self.json.map_or(usize::MAX, JsonKeys::quotes_to_repeat);
        let json = ends.json.iter().filter(|&&(_, quotes)| quotes >= least).map(|&(id, _)| id);
        let xml = ends.xml.iter().copied().filter(|_| self.call.is_some());
        let repeats = |&id: &u32| mask.is_allowed(id) && self.repeats(self.trie.token(id));
        let banned: Vec<_> = json.chain(xml).filter(repeats).collect();
        ban(mask, &banned);
    }

    /// Bans the tokens after which the grammar allows only used keys.
    pub(super) fn ban_dead_ends(&self, mask: &mut SimpleVob, matcher: &mut Matcher) {
        // Only a token with one of these marks can get to a new key, unless it starts within one.
        let starts: Vec<_> = (0..=u8::MAX).map(|byte| self.nears_repeat(&[byte])).collect();
        let (mut banned, mut probes) = (Vec::new(), MOST_PROBES);
        mask.iter_set_entries(|id| {
            let (id, bytes) = (id as u32, self.trie.token(id as u32));
            let may_near = bytes.first().is_some_and(|&byte| starts[usize::from(byte)])
                || bytes.iter().any(|byte| b"\",<".contains(byte));
            if may_near
                && self.nears_repeat(bytes)
                && self.is_dead_end(matcher, &[id], bytes, &mut probes)
            {
                banned.push(id);
            }
        });
        ban(mask, &banned);
    }

    /// Whether every way on from `tokens`, which spell `bytes`, repeats a key.
    fn is_dead_end(
        &self,
        matcher: &mut Matcher,
        tokens: &[u32],
        bytes: &[u8],
        probes: &mut usize,
    ) -> bool {
        let mut ways = Vec::new();
        for byte in b'\t'..=0xf4 {
            let Some(id) = self.trie.token_id(&[byte]) else { continue };
            let Some(left) = probes.checked_sub(1) else { return false };
            *probes = left;
            let (tokens, bytes) = ([tokens, &[id]].concat(), [bytes, &[byte]].concat());
            let is_allowed = matcher.validate_tokens(&tokens).is_ok_and(|it| it == tokens.len());
            if is_allowed && !self.repeats(&bytes) {
                if !self.nears_repeat(&bytes) {
                    return false;
                }
                ways.push((tokens, bytes));
            }
        }
        ways.iter().all(|(tokens, bytes)| self.is_dead_end(matcher, tokens, bytes, probes))
    }

    fn repeats(&self, bytes: &[u8]) -> bool {
        let more = [self.unread, bytes];
        self.json.is_some_and(|keys| keys.repeats(&more))
            || self.call.is_some_and(|call| call.repeats_argument(&more))
    }

    /// Whether `bytes` end on the way to a used key.
    fn nears_repeat(&self, bytes: &[u8]) -> bool {
        let more = [self.unread, bytes];
        self.json.is_some_and(|keys| keys.nears_repeat(&more))
            || self.call.is_some_and(|call| call.nears_repeat(&more))
    }
}

/// Bans nothing if that would leave no token, as when a schema asks for more keys than it allows.
fn ban(mask: &mut SimpleVob, banned: &[u32]) {
    banned.iter().for_each(|&id| mask.disallow_token(id));
    if !banned.is_empty() && mask.is_zero() {
        banned.iter().for_each(|&id| mask.allow_token(id));
    }
}
