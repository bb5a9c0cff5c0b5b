//! Questions to OpenGL.

use glow::HasContext;
use wgpu::Adapter;
use wgpu::hal::api::Gles;

use super::DeviceMemory;

/// From `GL_NVX_gpu_memory_info`, which Mesa has too. Both count KiB.
const DEDICATED_MEMORY: u32 = 0x9047;
const AVAILABLE_MEMORY: u32 = 0x9049;

pub(super) fn memory(adapter: &Adapter) -> Option<DeviceMemory> {
    // SAFETY: the context is only asked questions.
    let adapter = unsafe { adapter.as_hal::<Gles>() }?;
    let context = adapter.adapter_context().lock();
    let bytes = |name| {
        // SAFETY: the lock has made the context current, and the extension gives one integer.
        let kib = unsafe { context.get_parameter_i32(name) };
        u64::try_from(kib).ok().map(|kib| kib << 10)
    };
    let has_extension = context.supported_extensions().contains("GL_NVX_gpu_memory_info");
    let total = has_extension.then(|| bytes(DEDICATED_MEMORY))?.filter(|&total| total > 0)?;
    Some(DeviceMemory { total: Some(total), free: bytes(AVAILABLE_MEMORY) })
}

/// Whether a call since the last question has lacked memory. wgpu never asks.
pub(crate) fn has_run_out(adapter: &Adapter) -> bool {
    // SAFETY: the context is only asked questions.
    let Some(adapter) = (unsafe { adapter.as_hal::<Gles>() }) else { return false };
    let context = adapter.adapter_context().lock();
    // SAFETY: the lock has made the context current.
    let next_error = || unsafe { context.get_error() };
    // Each of the few kinds of error is reported once.
    std::iter::repeat_with(next_error).take(8).any(|error| error == glow::OUT_OF_MEMORY)
}
