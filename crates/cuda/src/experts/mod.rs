//! The mixture of experts: launches kernels/cuda/experts. The routing never leaves the card.

mod launch;
mod load;
mod parameters;
mod tiling;
mod weights;

pub(crate) use load::load;
