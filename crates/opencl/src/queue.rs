//! An in-order command queue. It calls the loader's entry points itself, because opencl3 asks for an
//! event with every command, and a step has hundreds of commands.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use bytemuck::Pod;
use cl3::error_codes::{CL_SUCCESS, DLOPEN_FUNCTION_NOT_AVAILABLE};
use opencl3::command_queue::CommandQueue;
use opencl3::kernel::Kernel;
use opencl3::types::CL_BLOCKING;

use crate::device::{Device, Memory};
use crate::error::{OpenClError, Result};

/// Calls a `clEnqueue` function with no events.
macro_rules! enqueue {
    ($queue:expr, $function:ident($($argument:expr),+)) => {{
        let library = cl3::load_library().as_ref().map_err(|_| OpenClError::NoLoader)?;
        let status = library.$function($queue.0.get(), $($argument),+, 0, null(), null_mut());
        match status.unwrap_or(DLOPEN_FUNCTION_NOT_AVAILABLE) {
            CL_SUCCESS => Ok(()),
            code => Err(OpenClError::Driver { code }),
        }
    }};
}

/// The driver checks each range against its allocation, and a transfer ends before its call does.
pub(crate) struct Queue(CommandQueue);

impl Queue {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self(CommandQueue::create_default(&device.context, 0)?))
    }

    pub(crate) fn write<T: Pod>(&self, memory: &Memory, start: usize, data: &[T]) -> Result<()> {
        let (bytes, data) = (size_of_val(data), data.as_ptr().cast::<c_void>());
        enqueue!(self, clEnqueueWriteBuffer(memory.handle(), CL_BLOCKING, start, bytes, data))
    }

    /// Writes `width` values from column `start` of each of the rows in `data`, which are `pitch`
    /// wide, to the rows of `memory` from `first`, which are `stride` wide.
    pub(crate) fn write_rows(
        &self,
        memory: &Memory,
        [first, stride]: [usize; 2],
        data: &[f32],
        [start, width, pitch]: [usize; 3],
    ) -> Result<()> {
        assert!(start + width <= pitch);
        let (to, from) = ([0, first, 0], [4 * start, 0, 0]);
        let (size, data) = ([4 * width, data.len() / pitch, 1], data.as_ptr().cast::<c_void>());
        enqueue!(
            self,
            clEnqueueWriteBufferRect(
                memory.handle(),
                CL_BLOCKING,
                to.as_ptr(),
                from.as_ptr(),
                size.as_ptr(),
                4 * stride,
                0,
                4 * pitch,
                0,
                data
            )
        )
    }

    pub(crate) fn read<T: Pod>(&self, memory: &Memory, start: usize, data: &mut [T]) -> Result<()> {
        let (bytes, data) = (size_of_val(data), data.as_mut_ptr().cast::<c_void>());
        enqueue!(self, clEnqueueReadBuffer(memory.handle(), CL_BLOCKING, start, bytes, data))
    }

    /// Every allocation is a whole number of words.
    pub(crate) fn clear(&self, memory: &Memory) -> Result<()> {
        let zero = (&raw const ZERO).cast::<c_void>();
        static ZERO: u32 = 0;
        enqueue!(self, clEnqueueFillBuffer(memory.handle(), zero, 4, 0, memory.bytes() as usize))
    }

    pub(crate) fn copy(&self, memory: &Memory, from: usize, to: usize, bytes: usize) -> Result<()> {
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
        let (all, each) = ([x * group, y, z], [group, 1, 1]);
        enqueue!(self, clEnqueueNDRangeKernel(kernel.get(), 3, null(), all.as_ptr(), each.as_ptr()))
    }

    /// Has the device start on what is queued.
    pub(crate) fn flush(&self) -> Result<()> {
        Ok(self.0.flush()?)
    }

    pub(crate) fn finish(&self) -> Result<()> {
        Ok(self.0.finish()?)
    }
}
