//! The Rust source that puts cubins into the program.

use crate::{Sm, Toolkit, Unit};

/// An expression of type `Kernels` that embeds the cubins of `units`.
///
/// The file that includes it supplies that type, and a `cubin!` macro from a name to its bytes.
pub fn kernel_table(sm: &Sm, toolkit: Toolkit, units: &[&Unit]) -> String {
    let module = |Unit { name, .. }: &&Unit| format!("    ({name:?}, cubin!({name:?})),\n");
    let modules: String = units.iter().map(module).collect();
    let release = toolkit.release();
    format!("Kernels {{ sm: \"{sm}\", toolkit: \"{release}\", modules: &[\n{modules}] }}\n")
}
