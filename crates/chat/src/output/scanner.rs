//! Finds strings in text that arrives in pieces.

/// Passes text on until one of its patterns is complete. Of patterns that end at the same place
/// the longest wins, so the result does not depend on how the text was cut.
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

    /// Appends to `passed` what can no longer be part of a pattern. If `letter` completes one, that
    /// pattern is returned instead.
    pub(super) fn push(&mut self, letter: char, passed: &mut String) -> Option<String> {
        self.held.push(letter);
        let complete = self.patterns.iter().filter(|pattern| self.held.ends_with(*pattern));
        if let Some(length) = complete.map(String::len).max() {
            let pattern = self.held.split_off(self.held.len() - length);
            self.flush(passed);
            return Some(pattern);
        }
        let begins = |at: &usize| self.patterns.iter().any(|p| p.starts_with(&self.held[*at..]));
        let kept = self.held.char_indices().map(|(at, _)| at).find(begins);
        passed.extend(self.held.drain(..kept.unwrap_or(self.held.len())));
        None
    }

    pub(super) fn flush(&mut self, passed: &mut String) {
        passed.push_str(&self.held);
        self.held.clear();
    }
}
