//! Chooses each generated token from the back end's logits.

mod draw;
mod logprobs;
mod rank;
mod repetition;
mod sampler;
mod unranked;

pub use logprobs::Logprobs;
pub(crate) use sampler::Sampler;
pub use sampler::TokenMask;
