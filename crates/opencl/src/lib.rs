//! The OpenCL back end, written for integrated GPUs. It needs OpenCL 1.2, finds the loader when it
//! is first used, and has the device's driver compile the kernels that are embedded in it.
//!
//! Loading has two halves. `ops` turns a program into a `plan`, which lists allocations, kernels and
//! launches without touching the device, and so also gives the footprint. `executor` carries it out.

mod backend;
mod cache;
mod device;
mod devices;
mod error;
mod executor;
mod launch;
mod ops;
mod packing;
mod plan;
mod probe;
mod queue;
mod sources;
mod step;
mod swap;
mod tuning;
mod upload;

pub use backend::OpenCl;
pub use devices::{DeviceInfo, devices};
pub use error::OpenClError;
pub use tuning::Options;
