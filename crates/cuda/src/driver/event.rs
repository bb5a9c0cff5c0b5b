//! Points in a stream, to time or to wait for.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUevent;

use super::{CudaContext, CudaStream};
use crate::CudaError;

/// A point in a stream.
pub(crate) struct CudaEvent {
    context: Arc<CudaContext>,
    pub(super) handle: CUevent,
}

// SAFETY: an event may move between threads.
unsafe impl Send for CudaEvent {}

impl CudaEvent {
    /// Notes the time at which the card finishes what is now in `stream`.
    pub(crate) fn record(stream: &CudaStream) -> Result<Self, CudaError> {
        let api = stream.context.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` outlives the call.
        unsafe { api.cuEventCreate(&mut handle, 0) }?;
        let event = Self { context: stream.context.clone(), handle };
        // SAFETY: the event and the stream are alive.
        unsafe { api.cuEventRecord(handle, stream.handle) }?;
        Ok(event)
    }

    /// The card must have passed both events.
    pub(crate) fn milliseconds_since(&self, start: &Self) -> Result<f32, CudaError> {
        let mut elapsed = 0.0;
        let api = self.context.enter()?;
        // SAFETY: both events are alive.
        unsafe { api.cuEventElapsedTime(&mut elapsed, start.handle, self.handle) }?;
        Ok(elapsed)
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        self.context.release(|api| unsafe { api.cuEventDestroy_v2(self.handle) });
    }
}
