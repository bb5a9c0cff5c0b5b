//! Compiles the kernels as [`ninfer_plan`] says: in parallel, and only those that are stale.
//!
//! One SM's folder holds `nvcc-version`, and for each unit `NAME.cubin`, `NAME.ptx` and the
//! compiler's messages in `NAME.log`. The flake's kernel packages have the same layout.

mod compiler;
mod disassembly;
mod error;
mod folder;
mod sources;

pub use disassembly::missing_instructions;
pub use error::Error;
pub use folder::{Cubins, provide};
pub use sources::Sources;
