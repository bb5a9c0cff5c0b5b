//! Questions to Metal.

use objc2_metal::{MTLDevice, MTLGPUFamily};
use wgpu::Adapter;
use wgpu::hal::api::Metal;

use super::DeviceMemory;

/// A SIMD group of Apple's own GPUs has 32 threads. Of other makers', Metal does not say beforehand.
pub(super) fn widest_sub_group(adapter: &Adapter) -> Option<usize> {
    // SAFETY: the device is only asked questions.
    let adapter = unsafe { adapter.as_hal::<Metal>() }?;
    adapter.raw_device().supportsFamily(MTLGPUFamily::Apple7).then_some(32)
}

pub(super) fn memory(adapter: &Adapter) -> Option<DeviceMemory> {
    // SAFETY: the device is only asked questions.
    let adapter = unsafe { adapter.as_hal::<Metal>() }?;
    let device = adapter.raw_device();
    let total = device.recommendedMaxWorkingSetSize();
    let free = total.saturating_sub(device.currentAllocatedSize() as u64);
    Some(DeviceMemory { total: Some(total), free: Some(free) })
}
