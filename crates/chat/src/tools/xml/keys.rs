//! The keys that a call has used, by which a guide keeps it from repeating one.

use std::collections::BTreeSet;

use crate::tools::PARAMETER_OPEN;

#[derive(Clone, Debug, Default)]
pub(super) struct Keys {
    /// Each in its `<parameter=KEY>`.
    tags: BTreeSet<Vec<u8>>,
    longest: usize,
    /// How many arguments have had a key that was used before.
    pub(super) repeats: usize,
}

impl Keys {
    pub(super) fn add(&mut self, key: &str) {
        let tag = format!("{PARAMETER_OPEN}{key}>").into_bytes();
        self.longest = self.longest.max(tag.len());
        self.repeats += usize::from(!self.tags.insert(tag));
    }

    /// Whether a tag that has `begun`, and `more` after it, spell a used one anywhere.
    pub(super) fn are_in(&self, begun: &str, more: &[&[u8]]) -> bool {
        let text = self.joined(begun, more);
        let is_used = |start: usize| {
            let tag = text[start..].split_inclusive(|&byte| byte == b'>').next();
            tag.is_some_and(|tag| self.tags.contains(tag))
        };
        (0..text.len()).any(|at| text[at] == b'<' && is_used(at))
    }

    /// Whether they end in the beginning of a used one.
    pub(super) fn begin_in(&self, begun: &str, more: &[&[u8]]) -> bool {
        let text = self.joined(begun, more);
        let Some(start) = text.iter().rposition(|&byte| byte == b'<') else { return false };
        let next = self.tags.range(text[start..].to_vec()..).next();
        next.is_some_and(|tag| tag.starts_with(&text[start..]))
    }

    /// Leaves out what cannot be part of a used tag, since this is asked for thousands of tokens.
    fn joined(&self, begun: &str, more: &[&[u8]]) -> Vec<u8> {
        let begun = if begun.len() < self.longest { begun } else { "" };
        if begun.is_empty() && !more.iter().any(|bytes| bytes.contains(&b'<')) {
            return Vec::new();
        }
        [begun.as_bytes(), &more.concat()].concat()
    }
}
