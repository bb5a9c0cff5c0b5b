//! The keys that an XML call has used, so that a guide can ban the tokens that would repeat one.
//!
//! The guide asks about a token before it is drawn. `begun` is the unfinished tag that the call
//! ends in, if any, and `more` holds the bytes that would follow.

use std::collections::BTreeSet;

use crate::markup::PARAMETER_OPEN;

#[derive(Clone, Debug, Default)]
pub(super) struct XmlKeys {
    /// Each in its `<parameter=KEY>`.
    tags: BTreeSet<Vec<u8>>,
    /// The length of the longest tag.
    longest: usize,
    /// How many arguments have had a key that was used before.
    pub(super) repeats: usize,
}

impl XmlKeys {
    pub(super) fn add(&mut self, key: &str) {
        let tag = format!("{PARAMETER_OPEN}{key}>").into_bytes();
        self.longest = self.longest.max(tag.len());
        if !self.tags.insert(tag) {
            self.repeats += 1;
        }
    }

    /// Whether `begun` and `more` together contain a used tag.
    pub(super) fn has_used_tag(&self, begun: &str, more: &[&[u8]]) -> bool {
        let text = self.joined(begun, more);
        let is_used = |start: usize| {
            let tag = text[start..].split_inclusive(|&byte| byte == b'>').next();
            tag.is_some_and(|tag| self.tags.contains(tag))
        };
        (0..text.len()).any(|at| text[at] == b'<' && is_used(at))
    }

    /// Whether they end partway through a used tag.
    pub(super) fn ends_in_used_prefix(&self, begun: &str, more: &[&[u8]]) -> bool {
        let text = self.joined(begun, more);
        let Some(start) = text.iter().rposition(|&byte| byte == b'<') else { return false };
        let next = self.tags.range(text[start..].to_vec()..).next();
        next.is_some_and(|tag| tag.starts_with(&text[start..]))
    }

    /// Joins `begun` and `more`, but leaves out what cannot be part of a used tag, since this runs
    /// for thousands of tokens.
    fn joined(&self, begun: &str, more: &[&[u8]]) -> Vec<u8> {
        let begun = if begun.len() < self.longest { begun } else { "" };
        if begun.is_empty() && !more.iter().any(|bytes| bytes.contains(&b'<')) {
            return Vec::new();
        }
        [begun.as_bytes(), &more.concat()].concat()
    }
}
