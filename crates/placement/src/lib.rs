//! Decides what of a model lives where, and runs a model that is split over several devices.

mod pipeline;

pub use pipeline::Pipeline;
