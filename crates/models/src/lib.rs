//! Model families: a config and weights in, a [`Program`](ninfer_program::Program) out.
//!
//! Every kind of file is first brought to one form: a checked config, and parameters with the names
//! and values that `.ninfer` version 3 gives them. Programs and converted files are made from that
//! form, so a family never needs to know where its weights came from.

mod config;
mod convert;
mod error;
mod families;
mod inspect;
mod lower;
mod model;
mod parameter;
mod recipe;
mod regroup;
mod sources;
mod synthetic;
mod vocabulary;

pub use error::Error;
pub use families::{Preset, Presets};
pub use inspect::{FormatTotal, Inspection, ModelSummary, inspect};
pub use model::Model;
