//! What the OpenCL and wgpu back ends share: all that names no API.
//!
//! Loading has two halves. `ops` turns a program into a `plan`, which lists allocations, kernels and
//! launches without touching the device, and so also gives the footprint. `executor` carries it out.
//! A back end is a [`Device`] with a [`Queue`], and a source for each [`Kernel`].

mod cache;
mod device;
mod executor;
mod kernel;
mod launch;
mod ops;
mod packing;
mod plan;
mod step;
mod swap;
mod upload;

pub use cache::{CachedBinary, cache_folder};
pub use device::{Device, Queue, Read, Tuning, numbered};
pub use executor::{footprint, load};
pub use kernel::{GemmShape, HeadShape, InputForm, Kernel, Tile};
pub use launch::{Argument, MemoryId, Passed};
pub use packing::{CHUNK, KernelFormat, PANEL_ROWS, can_pack, entry_bytes};
pub use plan::Allocation;
