//! The seam between models and back ends.
//!
//! A model is a [`Program`]: a static list of coarse [`Op`]s that are already fused. A [`Backend`]
//! loads it into an [`Executor`], which runs steps. A step is a list of [`Span`]s, each a run of
//! one sequence's tokens. The caller owns page and slot numbers; the back end owns the bytes.

mod backend;
mod buffer;
mod builder;
mod capacity;
mod error;
mod kv;
pub mod limits;
mod ops;
mod program;
mod step;

pub use backend::{Backend, Executor};
pub use buffer::{Buffer, BufferShape, Columns, Rows};
pub use builder::Builder;
pub use capacity::{Capacity, PAGE_TOKENS};
pub use error::Error;
pub use kv::{KvDtype, KvFormat};
pub use ops::{
    Attention, DeltaNet, Embed, Experts, Finish, Gather, HeadOrder, Linear, Mlp, Op, RmsNorm, Rope,
    Select, SharedExpert, Vector,
};
pub use program::Program;
pub use step::{Candidate, Pick, Selection, Span, StepRules};
