//! A queue of work for the card.
//!
//! Addresses on the card are not checked here. The driver refuses a copy that lies outside its
//! allocations, but not one that lands in the wrong one.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype, CUresult, CUstream, CUstream_flags};

use super::{CudaContext, CudaEvent, Ptr, View};
use crate::CudaError;

/// Work runs in the order that it is enqueued, and independently of other streams.
pub(crate) struct CudaStream {
    pub(crate) context: Arc<CudaContext>,
    pub(super) handle: CUstream,
}

// SAFETY: the driver's handles may be used from any thread that has entered the context.
unsafe impl Send for CudaStream {}
// SAFETY: as above.
unsafe impl Sync for CudaStream {}

impl CudaStream {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self, CudaError> {
        let mut handle = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `handle` outlives the call.
        unsafe { context.enter()?.cuStreamCreate(&mut handle, flags) }?;
        Ok(Self { context: context.clone(), handle })
    }

    pub(crate) fn wait(&self) -> Result<(), CudaError> {
        // SAFETY: the stream is alive.
        unsafe { self.context.enter()?.cuStreamSynchronize(self.handle) }
    }

    /// Whether all its work is done. It does not wait.
    pub(crate) fn is_idle(&self) -> Result<bool, CudaError> {
        const NOT_READY: u32 = CUresult::CUDA_ERROR_NOT_READY as u32;
        // SAFETY: the stream is alive.
        match unsafe { self.context.enter()?.cuStreamQuery(self.handle) } {
            Err(CudaError::Call { code: NOT_READY, .. }) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Holds its later work back until what is now in `other` is done.
    pub(crate) fn follow(&self, other: &Self) -> Result<(), CudaError> {
        let event = CudaEvent::record(other)?;
        // SAFETY: both are alive, and the driver keeps what it needs of the event.
        unsafe { self.context.enter()?.cuStreamWaitEvent(self.handle, event.handle, 0) }
    }

    /// Waits in a destructor. A failure means that the context is lost, and runs nothing more.
    pub(crate) fn wait_before_release(&self) {
        self.wait().ok();
    }

    pub(crate) fn zero(&self, to: Ptr, bytes: usize) -> Result<(), CudaError> {
        // SAFETY: no host memory is involved.
        unsafe { self.context.enter()?.cuMemsetD8Async(to, 0, bytes, self.handle) }
    }

    pub(crate) fn copy(&self, to: Ptr, from: Ptr, bytes: usize) -> Result<(), CudaError> {
        // SAFETY: no host memory is involved.
        unsafe { self.context.enter()?.cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle) }
    }

    /// # Safety
    /// The `bytes` at `from` must stay allocated, and only this stream may change them, until the
    /// stream has been waited for.
    pub(super) unsafe fn start_upload(
        &self,
        to: Ptr,
        from: *const u8,
        bytes: usize,
    ) -> Result<(), CudaError> {
        // SAFETY: passed on to the caller.
        unsafe { self.context.enter()?.cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.handle) }
    }

    /// # Safety
    /// The `bytes` at `to` must stay allocated, and only this stream may use them, until the stream
    /// has been waited for.
    pub(super) unsafe fn start_download(
        &self,
        to: *mut u8,
        from: Ptr,
        bytes: usize,
    ) -> Result<(), CudaError> {
        // SAFETY: passed on to the caller.
        unsafe { self.context.enter()?.cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.handle) }
    }

    /// Copies to the card after all earlier work, and waits.
    pub(crate) fn upload(&self, to: Ptr, from: &[u8]) -> Result<(), CudaError> {
        // SAFETY: `from` is borrowed until the wait ends.
        let started = unsafe { self.start_upload(to, from.as_ptr(), from.len()) };
        started.and(self.wait())
    }

    /// Copies from the card after all earlier work, and waits.
    pub(crate) fn download(&self, to: &mut [u8], from: Ptr) -> Result<(), CudaError> {
        // SAFETY: `to` is borrowed until the wait ends.
        let started = unsafe { self.start_download(to.as_mut_ptr(), from, to.len()) };
        started.and(self.wait())
    }

    /// Copies some `columns` of each row of `from`, whose rows have `width` values, and waits.
    pub(crate) fn upload_columns(
        &self,
        to: View,
        from: &[f32],
        width: usize,
        columns: Range<usize>,
    ) -> Result<(), CudaError> {
        assert!(columns.end <= width);
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 4 * columns.start,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: from.as_ptr().cast(),
            srcDevice: 0,
            srcArray: ptr::null_mut(),
            srcPitch: 4 * width,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: ptr::null_mut(),
            dstDevice: to.first.0,
            dstArray: ptr::null_mut(),
            dstPitch: 4 * to.stride as usize,
            WidthInBytes: 4 * columns.len(),
            Height: from.len() / width,
        };
        // SAFETY: the copy stays within `from`, which is borrowed until the wait ends.
        let started = unsafe { self.context.enter()?.cuMemcpy2DAsync_v2(&copy, self.handle) };
        started.and(self.wait())
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        self.wait_before_release();
        // SAFETY: it is destroyed once.
        self.context.release(|api| unsafe { api.cuStreamDestroy_v2(self.handle) });
    }
}
