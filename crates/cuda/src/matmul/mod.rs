//! The ops that read weight matrices.

use ninfer_program::{Embed, Experts, Linear};

use crate::CudaError;
use crate::loader::Loader;
use crate::step::DeviceOp;

type Loaded = Result<Box<dyn DeviceOp>, CudaError>;

#[derive(Default)]
pub(crate) struct Weights {}

impl Weights {
    pub(crate) fn embed(&mut self, _: &mut Loader, _: &Embed) -> Loaded {
        Err(CudaError::Kernels("there is no embedding kernel".into()))
    }

    pub(crate) fn linear(&mut self, _: &mut Loader, _: &Linear) -> Loaded {
        Err(CudaError::Kernels("there is no projection kernel".into()))
    }

    pub(crate) fn experts(&mut self, _: &mut Loader, _: &Experts) -> Loaded {
        Err(CudaError::Kernels("there is no expert kernel".into()))
    }
}
