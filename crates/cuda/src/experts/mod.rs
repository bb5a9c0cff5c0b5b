//! The mixture of experts: launches kernels/cuda/experts.

mod batch;
mod int8;
mod launch;
mod load;
mod parameters;
mod tiling;
mod weights;

pub(crate) use int8::may_use_int8;
pub(crate) use launch::DeviceExperts;
pub(crate) use load::load;
pub(crate) use parameters::ExpertParameters;
pub(crate) use weights::{mlp_packings, padded};
