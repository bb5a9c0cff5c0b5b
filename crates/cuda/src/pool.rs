//! Numbered places on the card.

use crate::driver::Ptr;
use crate::loader::Loader;

/// One KV cache's pages, or the state slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DevicePool {
    pub(crate) start: Ptr,
    /// The size of one page or slot.
    pub(crate) bytes: usize,
}

impl DevicePool {
    pub(crate) fn new(loader: &mut Loader, count: usize, bytes: usize) -> Self {
        Self { start: loader.alloc_pool(count.saturating_mul(bytes)), bytes }
    }

    pub(crate) fn at(self, number: u32) -> Ptr {
        self.start.offset(number as usize * self.bytes)
    }
}
