//! Pure build logic: from a target and features to what the build must do, or why it cannot.
//!
//! Nothing here reads a file, a variable or a tool. Build scripts gather those facts, ask for a
//! [`Plan`], and carry it out.

mod embed;
mod error;
mod features;
mod link;
mod manifest;
mod nvcc;
mod plan;
mod platform;
mod table;
mod toolkit;
mod version;

pub use embed::kernel_table;
pub use error::Error;
pub use link::{LinkMode, NativeLibrary};
pub use manifest::{Manifest, Unit};
pub use nvcc::portable_ptx;
pub use plan::{KernelOrigin, Kernels, Plan, Request};
pub use platform::Platform;
pub use table::{Row, Sm, Table};
pub use toolkit::Toolkit;
pub use version::Version;
