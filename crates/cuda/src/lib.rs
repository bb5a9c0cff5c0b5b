//! The CUDA back end.
//!
//! It builds without a toolkit: [`Cuda::open`] is handed compiled [`Kernels`], and finds the NVIDIA
//! driver when it is called. [`probe`] reports on the driver and its cards without any kernels.

mod backend;
mod driver;
mod error;
mod executor;
mod experts;
mod families;
mod graphs;
mod kernels;
mod launch;
mod loader;
mod lowered;
mod matmul;
mod ops;
mod packages;
mod probe;
mod profile;
mod spill;
mod step;
mod tables;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod trial;

pub use backend::Cuda;
pub use error::CudaError;
pub use kernels::Kernels;
pub use ninfer_plan::{Capabilities, ComputeCapability, CudaArch, CudaVersion, Sm, package_name};
pub use probe::{CardInfo, Probe, probe};
pub use profile::Profiler;
