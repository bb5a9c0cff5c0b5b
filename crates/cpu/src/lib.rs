//! The threaded back end. Each kernel is written once over a 16-lane vector, and compiled for every
//! [`Isa`] of the target; the widest that the processor has is chosen at run time.

mod activations;
mod backend;
mod executor;
mod host_kernels;
mod isa;
mod matmul;
mod memory;
mod ops;
mod pool;
mod simd;

pub use backend::{Cpu, CpuError};
pub use isa::Isa;
