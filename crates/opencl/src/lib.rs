//! The OpenCL back end, written for integrated GPUs. It needs OpenCL 1.2, finds the loader when it
//! is first used, and has the device's driver compile the kernels that are embedded in it.
//!
//! `ninfer_gpu` plans each program and packs its weights. This crate is its device and its queue.

mod backend;
mod commands;
mod device;
mod devices;
mod error;
mod kernels;
mod queue;
mod shapes;
mod sources;
mod tuning;

pub use backend::OpenCl;
pub use devices::{DeviceInfo, devices};
pub use error::OpenClError;
pub use tuning::Options;
