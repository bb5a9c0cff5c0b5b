//! UTF-8 that arrives in pieces.

/// Gives what `String::from_utf8_lossy` would for all the pieces together.
#[derive(Debug, Default)]
pub(super) struct Utf8Repair {
    /// The beginning of a character.
    pending: Vec<u8>,
}

impl Utf8Repair {
    /// Returns the text so far, but for an unfinished character at its end.
    pub(super) fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.pending.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..settled).as_slice()).into_owned()
    }

    /// Ends the text. An unfinished character becomes U+FFFD.
    pub(super) fn flush(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}
