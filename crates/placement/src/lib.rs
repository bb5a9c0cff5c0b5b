//! Decides what of a model lives where, and runs a model that is split over several devices.
//!
//! A [`Request`] and a [`Machine`] give a [`Placement`], which loads as one executor.

mod budget;
mod error;
mod ladder;
mod machine;
mod offloading;
mod overflowing;
mod part;
mod pipeline;
mod plan;
mod planner;

pub use error::{Error, Lack, Shortfall};
pub use ladder::HostWeights;
pub use machine::{Device, Machine, SpareCard};
pub use pipeline::Pipeline;
pub use plan::{Overflow, Placement, Stage};
pub use planner::{AGENT_CONTEXT, Request, USABLE_CONTEXT};
