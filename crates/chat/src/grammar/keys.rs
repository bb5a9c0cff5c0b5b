//! Follows the keys in JSON as it is written.

use std::collections::BTreeSet;

/// A key as it is written, and the offset of its object. A grammar gives each key one spelling.
type Key = (usize, Vec<u8>);

/// The keys in JSON that a grammar has let through.
#[derive(Clone, Default)]
pub(super) struct JsonKeys {
    used: BTreeSet<Key>,
    longest: usize,
    cursor: Cursor,
}

#[derive(Clone, Default)]
struct Cursor {
    offset: usize,
    /// The offset of each open object, and `None` for each open array.
    open: Vec<Option<usize>>,
    /// The string that is open, or else the next one, is a key.
    at_key: bool,
    in_string: bool,
    escaped: bool,
    key: Vec<u8>,
}

impl JsonKeys {
    /// How many bytes it has read.
    pub(super) fn offset(&self) -> usize {
        self.cursor.offset
    }

    pub(super) fn read(&mut self, bytes: &[u8]) {
        for key in bytes.iter().filter_map(|&byte| self.cursor.step(byte)) {
            self.longest = self.longest.max(key.1.len());
            self.used.insert(key);
        }
    }

    /// The fewest quotes that it takes from here to end a key that may have been used.
    pub(super) fn quotes_to_repeat(&self) -> usize {
        match &self.cursor {
            _ if self.used.is_empty() => 4,
            Cursor { in_string: false, .. } => 2,
            Cursor { at_key: true, key, .. } if key.len() <= self.longest => 1,
            _ => 3,
        }
    }

    /// Whether the bytes in `more` would end a key that its object already has.
    pub(super) fn repeats(&self, more: &[&[u8]]) -> bool {
        let mut fresh = BTreeSet::new();
        self.after(more).1.into_iter().any(|key| self.used.contains(&key) || !fresh.insert(key))
    }

    /// Whether they would end before such a key, or in its beginning.
    pub(super) fn nears_repeat(&self, more: &[&[u8]]) -> bool {
        let (Cursor { open, at_key, key, .. }, _) = self.after(more);
        let Some(&Some(object)) = open.last().filter(|_| at_key) else { return false };
        let next = self.used.range((object, key.clone())..).next();
        next.is_some_and(|used| used.0 == object && used.1.starts_with(&key))
    }

    /// Where `more` would lead, and the keys that it would end.
    fn after(&self, more: &[&[u8]]) -> (Cursor, Vec<Key>) {
        let bytes = more.concat();
        // Only as much is copied as can matter, so that this costs the same at any depth.
        let Cursor { open, key, .. } = &self.cursor;
        let open = open[open.len().saturating_sub(bytes.len() + 1)..].to_vec();
        let key = key[..key.len().min(self.longest + 1)].to_vec();
        let mut cursor = Cursor { open, key, ..self.cursor };
        let keys = bytes.into_iter().filter_map(|byte| cursor.step(byte)).collect();
        (cursor, keys)
    }
}

impl Cursor {
    /// Gives the key that this byte ends.
    fn step(&mut self, byte: u8) -> Option<Key> {
        self.offset += 1;
        if self.in_string {
            if byte == b'"' && !self.escaped {
                self.in_string = false;
                let object = (*self.open.last()?).filter(|_| std::mem::take(&mut self.at_key))?;
                return Some((object, std::mem::take(&mut self.key)));
            }
            self.escaped = byte == b'\\' && !self.escaped;
            self.key.extend(self.at_key.then_some(byte));
            return None;
        }
        match byte {
            b'"' => self.in_string = true,
            b'{' | b'[' => self.open.push((byte == b'{').then_some(self.offset)),
            b'}' | b']' => drop(self.open.pop()),
            _ => {}
        }
        if b"{[,]}".contains(&byte) {
            self.at_key = b"{,".contains(&byte) && matches!(self.open.last(), Some(Some(_)));
        }
        None
    }
}
