//! Groups of flags that several commands share.

mod context;
mod model;
pub(crate) mod parse;
mod reply;
mod sampling;
mod unavailable;

pub(crate) use context::{CacheOptions, ContextOptions, MOST_TOKENS};
pub(crate) use model::ModelOptions;
pub(crate) use reply::{ReplyOptions, template};
pub(crate) use sampling::SamplingOptions;
pub(crate) use unavailable::Unavailable;
