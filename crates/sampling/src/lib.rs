//! Sampling settings, and the order in which their sources override each other.
//!
//! A request, the flags, a model's file and its family's preset each give [`SamplingSettings`], in
//! which any member may be missing. [`SamplingLayers::resolve`] lays them over each other, and gives
//! the [`SamplingParams`] that the sampler takes.

mod layers;
mod params;
mod settings;

pub use layers::{SamplingLayers, SamplingPresets};
pub use params::SamplingParams;
pub use settings::SamplingSettings;
