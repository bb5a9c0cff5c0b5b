//! A queue of work for the card, and the graphs and events that are recorded from it.
//!
//! Device addresses are not checked: a wrong one is a fault on the card, which the driver reports,
//! and cannot touch the host's memory.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUevent, CUgraphExec, CUlaunchAttribute, CUlaunchAttributeID,
    CUlaunchAttributeValue, CUlaunchConfig, CUmemorytype, CUstream, CUstream_flags,
    CUstreamCaptureMode,
};

use super::{Context, Kernel, Ptr};
use crate::CudaError;
use crate::launch::Launch;

/// Work runs in the order that it is enqueued.
pub(crate) struct Stream {
    pub(crate) context: Arc<Context>,
    handle: CUstream,
}

// SAFETY: the driver's handles may be used from any thread that has entered the context.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, CudaError> {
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

    pub(crate) fn zero(&self, to: Ptr, bytes: usize) -> Result<(), CudaError> {
        // SAFETY: no host memory is involved.
        unsafe { self.context.enter()?.cuMemsetD8Async(to, 0, bytes, self.handle) }
    }

    pub(crate) fn copy(&self, to: Ptr, from: Ptr, bytes: usize) -> Result<(), CudaError> {
        // SAFETY: no host memory is involved.
        unsafe { self.context.enter()?.cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle) }
    }

    /// # Safety
    /// `from` must stay as it is until the stream has been waited for.
    pub(crate) unsafe fn start_upload(&self, to: Ptr, from: &[u8]) -> Result<(), CudaError> {
        let api = self.context.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { api.cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.handle) }
    }

    /// Copies to the card after all earlier work, and waits.
    pub(crate) fn upload(&self, to: Ptr, from: &[u8]) -> Result<(), CudaError> {
        // SAFETY: `from` is borrowed until the wait ends.
        unsafe { self.start_upload(to, from) }.and(self.wait())
    }

    /// Copies some `columns` of each row of `from` to rows that are `stride` values apart.
    ///
    /// # Safety
    /// As [`start_upload`](Self::start_upload).
    pub(crate) unsafe fn start_upload_rows(
        &self,
        (to, stride): (Ptr, usize),
        (from, width): (&[f32], usize),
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
            dstDevice: to.0,
            dstArray: ptr::null_mut(),
            dstPitch: 4 * stride,
            WidthInBytes: 4 * columns.len(),
            Height: from.len() / width,
        };
        // SAFETY: the copy stays within `from`, which the caller keeps as it is.
        unsafe { self.context.enter()?.cuMemcpy2DAsync_v2(&copy, self.handle) }
    }

    /// # Safety
    /// `to` must stay allocated, and only this stream may use it, until the stream has been waited for.
    pub(crate) unsafe fn start_download(&self, to: &mut [u8], from: Ptr) -> Result<(), CudaError> {
        let api = self.context.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { api.cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.handle) }
    }

    /// Copies from the card after all earlier work, and waits.
    pub(crate) fn download(&self, to: &mut [u8], from: Ptr) -> Result<(), CudaError> {
        // SAFETY: `to` is borrowed until the wait ends.
        unsafe { self.start_download(to, from) }.and(self.wait())
    }

    /// With `overlap`, the kernel may start before the one ahead of it ends.
    pub(crate) fn launch<P: Copy>(
        &self,
        kernel: Kernel,
        launch: Launch,
        overlap: bool,
        parameters: &P,
    ) -> Result<(), CudaError> {
        if kernel.parameter_bytes != size_of::<P>() {
            let (name, bytes) = (self.context.name_of(kernel), kernel.parameter_bytes);
            let given = size_of::<P>();
            return Err(CudaError::Kernels(format!("{name} takes {bytes} bytes, not {given}")));
        }
        let mut value = CUlaunchAttributeValue { pad: [0; 64] };
        value.programmaticStreamSerializationAllowed = 1;
        let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut attribute = CUlaunchAttribute { id, pad: [0; 4], value };
        let config = CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared,
            hStream: self.handle,
            attrs: &mut attribute,
            numAttrs: overlap.into(),
        };
        let mut parameter = ptr::from_ref(parameters).cast_mut().cast();
        let api = self.context.enter()?;
        // SAFETY: the driver only reads the parameter, whose size was checked, during the call.
        unsafe { api.cuLaunchKernelEx(&config, kernel.function, &mut parameter, ptr::null_mut()) }
            .map_err(|error| match error {
                CudaError::Call { call, code, reason } => {
                    let name = self.context.name_of(kernel);
                    CudaError::Call {
                        call,
                        code,
                        reason: format!("{reason}, at {name} {launch:?}"),
                    }
                }
                other => other,
            })
    }

    /// Records what `enqueue` launches instead of running it.
    pub(crate) fn capture(
        &self,
        enqueue: impl FnOnce() -> Result<(), CudaError>,
    ) -> Result<Graph, CudaError> {
        let api = self.context.enter()?;
        let (mut recorded, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the capture always ends, and each handle is used only after it was made.
        unsafe {
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            api.cuStreamBeginCapture_v2(self.handle, mode)?;
            let outcome = enqueue()
                .and(api.cuStreamEndCapture(self.handle, &mut recorded))
                .and_then(|()| api.cuGraphInstantiateWithFlags(&mut handle, recorded, 0));
            if !recorded.is_null() {
                _ = api.cuGraphDestroy(recorded);
            }
            outcome?;
            let graph = Graph { context: self.context.clone(), handle };
            // The first replay would otherwise allocate on the card.
            api.cuGraphUpload(handle, self.handle)?;
            Ok(graph)
        }
    }

    pub(crate) fn replay(&self, graph: &Graph) -> Result<(), CudaError> {
        // SAFETY: both are alive.
        unsafe { self.context.enter()?.cuGraphLaunch(graph.handle, self.handle) }
    }

    /// Notes the time at which the card reaches this point.
    pub(crate) fn mark(&self) -> Result<Event, CudaError> {
        let api = self.context.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` outlives the first call, and is an event in the second.
        unsafe {
            api.cuEventCreate(&mut handle, 0)?;
            let event = Event { context: self.context.clone(), handle };
            api.cuEventRecord(handle, self.handle)?;
            Ok(event)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        _ = self.wait();
        // SAFETY: it is destroyed once.
        _ = self.context.enter().and_then(|api| unsafe { api.cuStreamDestroy_v2(self.handle) });
    }
}

/// Launches that can be replayed with one call.
pub(crate) struct Graph {
    context: Arc<Context>,
    handle: CUgraphExec,
}

// SAFETY: a graph may move between threads.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        _ = self.context.enter().and_then(|api| unsafe { api.cuGraphExecDestroy(self.handle) });
    }
}

/// A point in a stream.
pub(crate) struct Event {
    context: Arc<Context>,
    handle: CUevent,
}

// SAFETY: an event may move between threads.
unsafe impl Send for Event {}

impl Event {
    /// The card must have passed both events.
    pub(crate) fn milliseconds_since(&self, start: &Self) -> Result<f32, CudaError> {
        let mut elapsed = 0.0;
        let api = self.context.enter()?;
        // SAFETY: both events are alive.
        unsafe { api.cuEventElapsedTime(&mut elapsed, start.handle, self.handle) }?;
        Ok(elapsed)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        _ = self.context.enter().and_then(|api| unsafe { api.cuEventDestroy_v2(self.handle) });
    }
}
