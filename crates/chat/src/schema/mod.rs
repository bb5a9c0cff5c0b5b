//! JSON values and JSON Schema. The tool-call parsers and the grammars both read schemas through
//! this module, which keeps them in agreement.

pub(crate) mod formats;
pub(crate) mod fuel;
pub(crate) mod literal;
pub(crate) mod pattern;
pub(crate) mod types;
pub(crate) mod validate;
pub(crate) mod variant;
