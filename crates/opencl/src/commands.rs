//! An in-order command queue. It calls the loader's entry points itself, because opencl3 asks for an
//! event with every command, and a step has hundreds of commands.

use std::ffi::c_void;
use std::mem;
use std::ptr::{null, null_mut};

use cl3::error_codes::{CL_SUCCESS, DLOPEN_FUNCTION_NOT_AVAILABLE};
use opencl3::command_queue::CommandQueue;
use opencl3::kernel::Kernel;
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};

use crate::device::{ClBuffer, OpenDevice};
use crate::error::{OpenClError, Result};

/// Calls a `clEnqueue` function with no events.
macro_rules! enqueue {
    ($queue:expr, $function:ident($($argument:expr),+)) => {{
        let library = cl3::load_library().as_ref().map_err(|_| OpenClError::NoLoader)?;
        let status = library.$function($queue.handle.get(), $($argument),+, 0, null(), null_mut());
        match status.unwrap_or(DLOPEN_FUNCTION_NOT_AVAILABLE) {
            CL_SUCCESS => Ok(()),
            code => Err(OpenClError::Driver { code }),
        }
    }};
}

/// The driver checks each range against its allocation. The device never sees borrowed host memory
/// after the call that borrowed it: a transfer either waits, or takes ownership of its source.
pub(crate) struct InOrderQueue {
    handle: CommandQueue,
    /// The sources of writes that the device may not have made yet.
    sources: Vec<Vec<u32>>,
}

impl InOrderQueue {
    pub(crate) fn new(device: &OpenDevice) -> Result<Self> {
        Ok(Self { handle: CommandQueue::create_default(&device.context, 0)?, sources: Vec::new() })
    }

    /// Writes `words` from byte `start` on, after all that is queued, and does not wait.
    pub(crate) fn start_write(
        &mut self,
        memory: &ClBuffer,
        start: usize,
        words: Vec<u32>,
    ) -> Result<()> {
        let bytes = size_of_val(&words[..]);
        let data = words.as_ptr().cast::<c_void>();
        // Moving the vector leaves its words where they are.
        self.sources.push(words);
        enqueue!(self, clEnqueueWriteBuffer(memory.handle(), CL_NON_BLOCKING, start, bytes, data))
    }

    /// Writes `data` from byte `start` on, after all that is queued, and may wait for that.
    pub(crate) fn write(&self, memory: &ClBuffer, start: usize, data: &[u8]) -> Result<()> {
        let bytes = data.len();
        let data = data.as_ptr().cast::<c_void>();
        enqueue!(self, clEnqueueWriteBuffer(memory.handle(), CL_BLOCKING, start, bytes, data))
    }

    /// Waits for all that is queued, and reads from byte `start` on.
    pub(crate) fn read(&self, memory: &ClBuffer, start: usize, data: &mut [u8]) -> Result<()> {
        let bytes = data.len();
        let data = data.as_mut_ptr().cast::<c_void>();
        enqueue!(self, clEnqueueReadBuffer(memory.handle(), CL_BLOCKING, start, bytes, data))
    }

    /// Every allocation is a whole number of words.
    pub(crate) fn clear(&self, memory: &ClBuffer) -> Result<()> {
        static ZERO: u32 = 0;
        let zero = (&raw const ZERO).cast::<c_void>();
        enqueue!(self, clEnqueueFillBuffer(memory.handle(), zero, 4, 0, memory.bytes() as usize))
    }

    pub(crate) fn copy(
        &self,
        memory: &ClBuffer,
        from: usize,
        to: usize,
        bytes: usize,
    ) -> Result<()> {
        enqueue!(self, clEnqueueCopyBuffer(memory.handle(), memory.handle(), from, to, bytes))
    }

    /// # Safety
    ///
    /// The kernel's arguments must be set, and hold all that this many groups will touch.
    pub(crate) unsafe fn launch(
        &self,
        kernel: &Kernel,
        group: usize,
        [x, y, z]: [usize; 3],
    ) -> Result<()> {
        let global = [x * group, y, z];
        let local = [group, 1, 1];
        enqueue!(
            self,
            clEnqueueNDRangeKernel(kernel.get(), 3, null(), global.as_ptr(), local.as_ptr())
        )
    }

    /// Has the device start on what is queued.
    pub(crate) fn flush(&self) -> Result<()> {
        Ok(self.handle.flush()?)
    }

    /// Waits for all that is queued.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.handle.finish()?;
        self.sources.clear();
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn handle(&self) -> opencl3::types::cl_command_queue {
        self.handle.get()
    }
}

impl Drop for InOrderQueue {
    fn drop(&mut self) {
        if self.finish().is_err() {
            // The driver may still read them.
            mem::forget(mem::take(&mut self.sources));
        }
    }
}
