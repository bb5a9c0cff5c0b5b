//! Host memory that a stream copies to and from while the host goes on.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use cudarc::driver::sys::CU_MEMHOSTALLOC_DEVICEMAP;

use super::{CudaStream, Ptr};
use crate::CudaError;
use crate::budget::PinGrant;

enum HostStorage {
    Pinned(*mut u32),
    Pageable(Vec<u32>),
}

/// Zeroed words. They are never lent out or freed while a copy may be using them.
pub(crate) struct HostBuffer {
    stream: Arc<CudaStream>,
    storage: HostStorage,
    words: usize,
    /// Whether a copy has been started since this buffer last waited for the stream.
    is_copying: bool,
    /// Kept while a large buffer is pinned.
    grant: Option<PinGrant>,
}

// SAFETY: the pinned allocation is owned, as a vector's is.
unsafe impl Send for HostBuffer {}

impl HostBuffer {
    /// A small buffer that every step uses, pinned if the system allows it. A copy to or from pageable
    /// memory may wait for the stream.
    pub(crate) fn new(stream: &Arc<CudaStream>, words: usize) -> Self {
        Self::pinned(stream, words).unwrap_or_else(|| {
            tracing::warn!(
                "pinned host memory is not available, so each step takes a little longer"
            );
            Self::with_storage(stream, HostStorage::Pageable(vec![0; words]), words)
        })
    }

    /// A large buffer, pinned only if the system can spare that much. `None` if the host has no room.
    pub(crate) fn large(stream: &Arc<CudaStream>, words: usize) -> Option<Self> {
        if let Some(grant) = stream.context.may_pin(words.checked_mul(4)?) {
            if let Some(mut buffer) = Self::pinned(stream, words) {
                buffer.grant = Some(grant);
                return Some(buffer);
            }
            grant.refused();
        }
        Self::pageable(stream, words)
    }

    /// `None` if the host has no room.
    pub(crate) fn pageable(stream: &Arc<CudaStream>, words: usize) -> Option<Self> {
        let mut pageable = Vec::new();
        pageable.try_reserve_exact(words).ok()?;
        pageable.resize(words, 0);
        Some(Self::with_storage(stream, HostStorage::Pageable(pageable), words))
    }

    pub(crate) fn pinned(stream: &Arc<CudaStream>, words: usize) -> Option<Self> {
        let bytes = words.checked_mul(4)?;
        let mut start = ptr::null_mut();
        let flags = CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: `start` outlives the call.
        unsafe { stream.context.enter().ok()?.cuMemHostAlloc(&mut start, bytes, flags) }.ok()?;
        let start = start.cast::<u32>();
        // SAFETY: the allocation is page-aligned and holds `words` words.
        unsafe { start.write_bytes(0, words) };
        Some(Self::with_storage(stream, HostStorage::Pinned(start), words))
    }

    fn with_storage(stream: &Arc<CudaStream>, storage: HostStorage, words: usize) -> Self {
        Self { stream: stream.clone(), storage, words, is_copying: false, grant: None }
    }

    pub(crate) fn is_pinned(&self) -> bool {
        matches!(self.storage, HostStorage::Pinned(_))
    }

    /// The contents. If a copy has been started since the last call, this waits for the stream.
    pub(crate) fn wait_for_words(&mut self) -> Result<&mut [u32], CudaError> {
        if self.is_copying {
            self.stream.wait()?;
            self.is_copying = false;
        }
        // SAFETY: the words are initialised, no copy is using them, and none can start while
        // `self` is borrowed.
        Ok(unsafe { slice::from_raw_parts_mut(self.start(), self.words) })
    }

    /// Enqueues a copy of some of its `bytes` to the card.
    pub(crate) fn start_upload(&mut self, bytes: Range<usize>, to: Ptr) -> Result<(), CudaError> {
        let from = self.lend_to_stream(&bytes);
        // SAFETY: the range is in bounds, and the host leaves it alone until the stream is idle.
        unsafe { self.stream.start_upload(to, from, bytes.len()) }
    }

    /// Enqueues a copy from the card into some of its `bytes`.
    pub(crate) fn start_download(
        &mut self,
        bytes: Range<usize>,
        from: Ptr,
    ) -> Result<(), CudaError> {
        let to = self.lend_to_stream(&bytes);
        // SAFETY: the range is in bounds, and the host leaves it alone until the stream is idle.
        unsafe { self.stream.start_download(to, from, bytes.len()) }
    }

    /// Where kernels find the first word, if it is pinned.
    pub(crate) fn card_address(&self) -> Option<Ptr> {
        let HostStorage::Pinned(start) = self.storage else { return None };
        let mut address = Ptr::NULL;
        let api = self.stream.context.enter().ok()?;
        // SAFETY: the driver made the allocation, and `address` outlives the call.
        unsafe { api.cuMemHostGetDevicePointer_v2(&mut address, start.cast(), 0) }.ok()?;
        Some(address)
    }

    /// Call it before the stream is given kernels that use the buffer. They then count as a copy.
    pub(crate) fn lend_to_kernels(&mut self) {
        self.is_copying = true;
    }

    /// Words `2 * index` and the next of a pinned buffer, which a kernel may be about to write as one.
    pub(crate) fn peek_pair(&mut self, index: usize) -> u64 {
        assert!(self.is_pinned() && index < self.words / 2);
        // SAFETY: the pair is in bounds and aligned, and no reference to it is out.
        unsafe { AtomicU64::from_ptr(self.start().cast::<u64>().add(index)) }
            .load(Ordering::Acquire)
    }

    /// Spares the next use its wait for the stream.
    ///
    /// # Safety
    /// All the copies and kernels that were given the buffer must be done with it.
    pub(crate) unsafe fn take_back(&mut self) {
        self.is_copying = false;
    }

    /// The address of `bytes`. It makes no reference, since earlier copies may be in flight.
    fn lend_to_stream(&mut self, bytes: &Range<usize>) -> *mut u8 {
        assert!(bytes.start <= bytes.end && bytes.end <= 4 * self.words);
        self.is_copying = true;
        self.start().cast::<u8>().wrapping_add(bytes.start)
    }

    fn start(&mut self) -> *mut u32 {
        match &mut self.storage {
            HostStorage::Pinned(start) => *start,
            HostStorage::Pageable(words) => words.as_mut_ptr(),
        }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if self.is_copying {
            self.stream.wait_before_release();
        }
        if let HostStorage::Pinned(start) = self.storage {
            // SAFETY: it is freed once, and no copy is using it.
            self.stream.context.release(|api| unsafe { api.cuMemFreeHost(start.cast()) });
        }
    }
}
