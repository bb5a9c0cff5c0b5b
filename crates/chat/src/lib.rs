//! Text on its way into and out of a model. This crate does no I/O.
//!
//! A [`Template`] turns a [`Conversation`] into a [`Prompt`], with the model's [`Tokenizer`]. An
//! [`OutputStream`] turns the generated ids back into reasoning and an answer.

mod conversation;
mod error;
mod messages_file;
mod output;
mod prompt;
mod resources;
mod template;
mod tokenizer;

pub use conversation::{Conversation, Message, Role, ToolCall};
pub use error::Error;
pub use output::{Delta, OutputOptions, OutputStream};
pub use prompt::{Prompt, PromptOptions, ReasoningEffort};
pub use resources::Resources;
pub use template::Template;
pub use tokenizer::{SamplingDefaults, Tokenizer};

const THINK_OPEN: &str = "<think>";
const THINK_CLOSE: &str = "</think>";
