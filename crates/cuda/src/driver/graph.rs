//! CUDA graphs.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraphExec, CUstreamCaptureMode};

use super::{CudaContext, CudaStream};
use crate::CudaError;

/// Launches that can be replayed with one call.
pub(crate) struct Graph {
    context: Arc<CudaContext>,
    handle: CUgraphExec,
}

// SAFETY: a graph may move between threads.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `enqueue` launches on `stream`, instead of running it.
    pub(crate) fn capture(
        stream: &CudaStream,
        enqueue: impl FnOnce() -> Result<(), CudaError>,
    ) -> Result<Self, CudaError> {
        let api = stream.context.enter()?;
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive, and the capture is ended below even if `enqueue` fails.
        unsafe { api.cuStreamBeginCapture_v2(stream.handle, mode) }?;
        let enqueued = enqueue();
        let mut recorded = ptr::null_mut();
        // SAFETY: `recorded` outlives the call.
        let ended = unsafe { api.cuStreamEndCapture(stream.handle, &mut recorded) };

        let mut handle = ptr::null_mut();
        let instantiated = enqueued.and(ended).and_then(|()| {
            // SAFETY: the capture ended well, so `recorded` is a graph.
            unsafe { api.cuGraphInstantiateWithFlags(&mut handle, recorded, 0) }
        });
        if !recorded.is_null() {
            // SAFETY: it is destroyed once, and the executable graph does not depend on it.
            stream.context.release(|api| unsafe { api.cuGraphDestroy(recorded) });
        }
        instantiated?;
        let graph = Self { context: stream.context.clone(), handle };
        // The first replay would otherwise allocate on the card.
        // SAFETY: the graph and the stream are alive.
        unsafe { api.cuGraphUpload(handle, stream.handle) }?;
        Ok(graph)
    }

    pub(crate) fn replay(&self, stream: &CudaStream) -> Result<(), CudaError> {
        // SAFETY: the graph and the stream are alive.
        unsafe { self.context.enter()?.cuGraphLaunch(self.handle, stream.handle) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        self.context.release(|api| unsafe { api.cuGraphExecDestroy(self.handle) });
    }
}
