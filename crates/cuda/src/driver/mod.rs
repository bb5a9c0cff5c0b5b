//! The NVIDIA driver: finding it, calling it, and owning what it hands out.

mod api;
mod context;
mod event;
mod graph;
mod host_buffer;
mod host_region;
mod kernel;
mod locate;
mod memory;
mod nvml;
mod ptr;
mod stream;
mod upload_ring;
mod wddm;

pub(crate) use api::Api;
pub(crate) use context::{Carveout, CudaContext};
pub(crate) use event::CudaEvent;
pub(crate) use graph::Graph;
pub(crate) use host_buffer::HostBuffer;
pub(crate) use host_region::HostRegion;
pub(crate) use kernel::{Kernel, KernelParameters, LaunchConfig};
#[cfg(test)]
pub(crate) use locate::places;
pub(crate) use locate::{Driver, MemoryManager};
pub(crate) use memory::DeviceMemory;
pub(crate) use nvml::{CardProcess, NvmlCard};
pub(crate) use ptr::{Ptr, View};
pub(crate) use stream::CudaStream;
pub(crate) use upload_ring::{RingWriter, UploadRing};
pub(crate) use wddm::{SystemBudget, WddmAdapter};
