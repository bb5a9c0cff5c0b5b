//! Model families: a config and weights in, a [`Program`](ninfer_program::Program) out.
//!
//! Every kind of file is first brought to one form: a checked config, and parameters with the names
//! and values that `.ninfer` version 3 gives them. Programs and converted files are made from that
//! form, so a family never needs to know where its weights came from.
//!
//! A model that sees also has a [`Tower`]: a second program, and the [`Processor`] that feeds it.

mod config;
mod convert;
mod draft;
mod error;
mod families;
mod inspect;
mod lower;
mod model;
mod parameter;
mod processor;
mod recipe;
mod regroup;
mod sources;
mod synthetic;
mod tower;
mod vocabulary;

pub use draft::DraftHead;
pub use error::Error;
pub use families::{Preset, Presets};
pub use inspect::{FormatTotal, Inspection, ModelSummary, TowerSummary, inspect};
pub use model::{Model, ProgramOptions};
pub use processor::{Layout, MAX_VISION_TOKENS, MediaError, Plan, Prepared, Processor};
pub use synthetic::is_synthetic;
pub use tower::Tower;
