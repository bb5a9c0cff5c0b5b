//! Which tokens a draw may give.

use std::fmt;
use std::sync::{Arc, LazyLock};

type MaskBits = Option<Vec<u32>>;

/// The tokens that a grammar allows, which need not be known when a step is submitted.
///
/// The first thread to ask for the [`bits`](Self::bits) works them out, and any other waits for it.
/// So a worker can do that while the device runs, and a back end that gets there first loses nothing.
/// Clones share the work.
#[derive(Clone)]
pub struct TokenMask(Arc<LazyLock<MaskBits, Box<dyn FnOnce() -> MaskBits + Send>>>);

impl TokenMask {
    /// A mask whose [`bits`](Self::bits) will come from `work`.
    pub fn lazy(work: impl FnOnce() -> Option<Vec<u32>> + Send + 'static) -> Self {
        Self(Arc::new(LazyLock::new(Box::new(work))))
    }

    /// A mask with these [`bits`](Self::bits).
    pub fn new(bits: Vec<u32>) -> Self {
        Self::lazy(|| Some(bits))
    }

    /// Token `t` is allowed if bit `t % 32` of word `t / 32` is set. Missing words are zero. `None`
    /// allows every token.
    pub fn bits(&self) -> Option<&[u32]> {
        self.0.as_deref()
    }
}

impl fmt::Debug for TokenMask {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("TokenMask").finish_non_exhaustive()
    }
}
