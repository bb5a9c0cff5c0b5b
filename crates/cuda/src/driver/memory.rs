//! Memory on the card, and host memory for copies to and from it.

use std::sync::Arc;
use std::{ptr, slice};

use bytemuck::{Pod, Zeroable};

use super::Context;
use crate::CudaError;

/// An address on the card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Ptr(pub(crate) u64);

impl Ptr {
    pub(crate) const NULL: Self = Self(0);

    pub(crate) fn offset(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u64))
    }
}

/// One allocation on the card.
pub(crate) struct DeviceMemory {
    context: Arc<Context>,
    pub(crate) start: Ptr,
}

impl DeviceMemory {
    pub(crate) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self, CudaError> {
        let mut start = Ptr::NULL;
        // SAFETY: `start` outlives the call.
        unsafe { context.enter()?.cuMemAlloc_v2(&mut start, bytes) }?;
        Ok(Self { context: context.clone(), start })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and the driver first waits for work that is under way.
        _ = self.context.enter().and_then(|api| unsafe { api.cuMemFree_v2(self.start) });
    }
}

/// Zeroed words on the host: pinned if the system allows it, since that makes copies quicker.
pub(crate) enum HostMemory {
    Pinned { context: Arc<Context>, start: *mut u32, words: usize },
    Pageable(Vec<u32>),
}

// SAFETY: the pinned allocation is owned, as a vector's is.
unsafe impl Send for HostMemory {}

impl HostMemory {
    pub(crate) fn new(context: &Arc<Context>, words: usize) -> Self {
        Self::pinned(context, words).unwrap_or_else(|| {
            tracing::warn!(
                "pinned host memory is not available, so each step takes a little longer"
            );
            Self::Pageable(vec![0; words])
        })
    }

    pub(crate) fn pinned(context: &Arc<Context>, words: usize) -> Option<Self> {
        let (mut start, bytes) = (ptr::null_mut(), words.checked_mul(4)?);
        // SAFETY: `start` outlives the call.
        unsafe { context.enter().ok()?.cuMemHostAlloc(&mut start, bytes, 0) }.ok()?;
        let start = start.cast::<u32>();
        // SAFETY: the allocation is page-aligned and holds `words` words.
        unsafe { start.write_bytes(0, words) };
        Some(Self::Pinned { context: context.clone(), start, words })
    }

    pub(crate) fn words(&mut self) -> &mut [u32] {
        match self {
            // SAFETY: the words are initialised, and borrowed through `self` alone.
            Self::Pinned { start, words, .. } => unsafe {
                slice::from_raw_parts_mut(*start, *words)
            },
            Self::Pageable(words) => words,
        }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Self::Pinned { context, start, .. } = self {
            // SAFETY: it is freed once, and the driver first waits for copies that are under way.
            _ = context.enter().and_then(|api| unsafe { api.cuMemFreeHost(start.cast()) });
        }
    }
}
