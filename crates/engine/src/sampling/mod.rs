//! Tells the back end how to draw each generated token.

mod grammar;
mod logprobs;
mod repetition;
mod sampler;

pub use grammar::Grammar;
pub use logprobs::Logprobs;
pub(crate) use sampler::Sampler;
