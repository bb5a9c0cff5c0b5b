//! Compiles the kernels as [`ninfer_plan`] says: in parallel, and only those that are stale.
//!
//! One SM's folder holds `nvcc-version` and `capabilities.toml`, which say how it was compiled, and
//! for each unit `NAME.cubin`, `NAME.ptx` and the compiler's messages in `NAME.log`. The flake's
//! kernel packages have the same layout.

mod compiler;
mod disassembly;
mod error;
mod files;
mod folder;
mod source_tree;

pub use disassembly::missing_instructions;
pub use error::Error;
pub use folder::{Cubins, provide};
pub use source_tree::SourceTree;
