//! Weight matrices on the card, and the ops that only read them.

mod embed;
mod layout;
mod linear;
mod mlp;
mod operands;
mod products;
mod quantised;
mod repack;
mod tiling;
mod upload;
mod weights;

pub(crate) use layout::{Packed, TILE_COLS, TILE_ROWS};
pub(crate) use mlp::leading_mlp;
pub(crate) use operands::Operands;
pub(crate) use weights::Weights;

use crate::CudaError;
use crate::step::DeviceOp;

type Loaded = Result<Box<dyn DeviceOp>, CudaError>;
