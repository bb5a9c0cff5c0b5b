//! The NVIDIA driver: finding it, calling it, and owning what it hands out.

mod api;
mod context;
mod locate;
mod memory;
mod stream;

pub(crate) use api::Api;
pub(crate) use context::{Context, Kernel};
pub(crate) use locate::Driver;
#[cfg(test)]
pub(crate) use locate::places;
pub(crate) use memory::{DeviceMemory, HostMemory, Ptr};
pub(crate) use stream::{Event, Graph, Stream};
