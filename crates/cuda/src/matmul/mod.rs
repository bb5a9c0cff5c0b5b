//! Weight matrices on the card, and the ops that only read them.

mod embed;
mod layout;
mod repack;
mod upload;
mod weights;

use ninfer_program::Linear;

pub(crate) use layout::{Packed, TILE_COLS, TILE_ROWS};
pub(crate) use weights::Weights;

use crate::CudaError;
use crate::loader::Loader;
use crate::step::DeviceOp;

type Loaded = Result<Box<dyn DeviceOp>, CudaError>;

impl Weights {
    pub(crate) fn linear(&mut self, _: &mut Loader, _: &Linear) -> Loaded {
        Err(CudaError::Kernels("there is no projection kernel".into()))
    }
}
