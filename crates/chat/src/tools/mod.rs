//! Tools, and the streaming parser of the calls that a model writes.
//!
//! `stream` finds where a call begins, and hands its characters to `xml` or `json`. Both pass each
//! argument to `arguments`, which writes them as JSON with the types that `typing` works out.

mod arguments;
mod json;
mod stream;
mod tool;
mod typing;
mod xml;

pub(crate) use stream::CallPosition;
pub use stream::{AnswerSegment, ToolCallParser};
pub use tool::{CallStyle, Tool};
