//! Groups of flags that several commands share.

mod context;
mod draft;
mod input;
mod media;
mod model;
mod network;
pub(crate) mod parse;
mod reply;
mod sampling;
mod spill;
mod tower;

pub(crate) use context::{CacheOptions, ContextOptions, MOST_TOKENS};
pub(crate) use draft::DraftOptions;
pub(crate) use input::InputOptions;
pub(crate) use media::MediaOptions;
pub(crate) use model::ModelOptions;
pub(crate) use network::NetworkOptions;
pub(crate) use reply::{ReplyOptions, template};
pub(crate) use sampling::SamplingOptions;
pub(crate) use spill::SpillOptions;
pub(crate) use tower::{Opened, TowerOptions};
