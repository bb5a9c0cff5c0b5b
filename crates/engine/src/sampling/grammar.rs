//! What the engine needs of a grammar.

use std::fmt::Debug;

use ninfer_program::TokenMask;

/// Limits the tokens that one sequence draws. Its methods are called while the device waits, so they
/// leave any slow work to a [lazy](TokenMask::lazy) mask.
pub trait Grammar: Debug + Send {
    /// How many of these draft tokens could come next, one after another. The rest are not verified.
    /// The answer bears only on speed.
    fn allowed_drafts(&mut self, drafts: &[u32]) -> usize {
        drafts.len()
    }

    /// The mask for the sequence's token at `position`, and for the one after each of the `drafts`,
    /// should those be its next tokens. No masks at all allow every token.
    fn masks(&mut self, position: usize, drafts: &[u32]) -> Vec<TokenMask>;
}

/// The same tokens are allowed everywhere.
impl Grammar for TokenMask {
    fn masks(&mut self, _: usize, drafts: &[u32]) -> Vec<TokenMask> {
        vec![self.clone(); 1 + drafts.len()]
    }
}
