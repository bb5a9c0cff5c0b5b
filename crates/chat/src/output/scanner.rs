//! Finds strings in text that arrives in pieces.

/// Passes text on until one of its patterns is complete. Of patterns that end at the same place the
/// longest wins, so the result does not depend on how the text was split into tokens.
#[derive(Debug)]
pub(super) struct Scanner {
    patterns: Vec<String>,
    /// Text that may be the beginning of a pattern.
    held: String,
}

impl Scanner {
    pub(super) fn new(patterns: Vec<String>) -> Self {
        Self { patterns, held: String::new() }
    }

    /// Takes a character, and appends to `passed` whatever can no longer be part of a pattern.
    /// Returns the pattern that the character completes, if any; that is not passed on.
    pub(super) fn push(&mut self, character: char, passed: &mut String) -> Option<String> {
        self.held.push(character);
        let complete = self.patterns.iter().filter(|pattern| self.held.ends_with(*pattern));
        if let Some(length) = complete.map(String::len).max() {
            let pattern = self.held.split_off(self.held.len() - length);
            self.flush(passed);
            return Some(pattern);
        }
        let begins_pattern =
            |&at: &usize| self.patterns.iter().any(|pattern| pattern.starts_with(&self.held[at..]));
        let keep_from = self.held.char_indices().map(|(at, _)| at).find(begins_pattern);
        passed.extend(self.held.drain(..keep_from.unwrap_or(self.held.len())));
        None
    }

    /// Passes on what is held, since no more text will come.
    pub(super) fn flush(&mut self, passed: &mut String) {
        passed.push_str(&self.held);
        self.held.clear();
    }
}
