//! Questions to Metal.

use objc2_metal::MTLDevice;
use wgpu::Adapter;
use wgpu::hal::api::Metal;

use super::DeviceMemory;

/// The threads of a SIMD group on Apple's GPUs.
pub(super) const SIMD_GROUP: usize = 32;

pub(super) fn memory(adapter: &Adapter) -> Option<DeviceMemory> {
    // SAFETY: the device is only asked questions.
    let adapter = unsafe { adapter.as_hal::<Metal>() }?;
    let device = adapter.raw_device();
    let total = device.recommendedMaxWorkingSetSize();
    let free = total.saturating_sub(device.currentAllocatedSize() as u64);
    Some(DeviceMemory { total: Some(total), free: Some(free) })
}
