//! What wgpu does not say or do, asked of each API itself.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod egl;
#[cfg(target_vendor = "apple")]
mod metal;
#[cfg(not(target_vendor = "apple"))]
mod opengl;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

use wgpu::{Adapter, Instance};

/// A device's memory, in bytes, as far as its API says.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeviceMemory {
    pub(crate) total: Option<u64>,
    /// What this process could still take.
    pub(crate) free: Option<u64>,
}

cfg_select! {
    any(target_os = "linux", target_os = "android") => {
        pub(crate) use egl::{set_context_current, with_newer_context};
    }
    _ => {
        pub(crate) fn with_newer_context(_: &Instance, _: &Adapter) -> Option<Adapter> {
            None
        }

        pub(crate) fn set_context_current(_: bool) {}
    }
}

cfg_select! {
    target_vendor = "apple" => {
        pub(crate) fn memory(adapter: &Adapter) -> DeviceMemory {
            metal::memory(adapter).unwrap_or_default()
        }

        pub(crate) fn has_integer_dots(_: &Adapter) -> bool {
            false
        }

        pub(crate) fn widest_sub_group(adapter: &Adapter) -> Option<usize> {
            metal::widest_sub_group(adapter)
        }

        pub(crate) fn watch_validation(_: &Instance) -> bool {
            false
        }

        pub(crate) fn open_compute_queue(
            _: &Adapter,
            _: &wgpu::DeviceDescriptor<'_>,
        ) -> Option<Result<(wgpu::Device, wgpu::Queue), String>> {
            None
        }

        pub(crate) fn has_run_out(_: &Adapter) -> bool {
            false
        }

        pub(crate) fn validation_fault() -> Option<String> {
            None
        }
    }
    _ => {
        pub(crate) use opengl::has_run_out;
        pub(crate) use vulkan::{open_compute_queue, validation_fault};

        pub(crate) fn memory(adapter: &Adapter) -> DeviceMemory {
            vulkan::memory(adapter).or_else(|| opengl::memory(adapter)).unwrap_or_default()
        }

        /// Whether dot products of packed bytes are the device's own. wgpu would emulate them.
        pub(crate) fn has_integer_dots(adapter: &Adapter) -> bool {
            vulkan::has_integer_dots(adapter).unwrap_or(false)
        }

        pub(crate) fn widest_sub_group(adapter: &Adapter) -> Option<usize> {
            vulkan::widest_sub_group(adapter)
        }

        /// Has the validation layer's complaints kept for [`validation_fault`], if there is a layer.
        pub(crate) fn watch_validation(instance: &Instance) -> bool {
            vulkan::watch_validation(instance).is_some()
        }
    }
}
