//! Launches kernels/cuda/embed/embed.cu.

use std::slice;

use ninfer_program::{Embed, Rows};

use super::{Loaded, Packed, Weights};
use crate::CudaError;
use crate::driver::{Kernel, Ptr};
use crate::launch::Launch;
use crate::loader::{Loader, View};
use crate::step::{DeviceOp, Step};

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    table: Packed,
    output: View,
    tokens: Ptr,
    width: u32,
}

struct DeviceEmbed {
    kernel: Kernel,
    parameters: Parameters,
}

impl Weights {
    pub(crate) fn embed(&mut self, loader: &mut Loader, op: &Embed) -> Loaded {
        let parameters = Parameters {
            table: self.stacked(loader, slice::from_ref(&op.table))?,
            output: loader.view(op.output.columns(0)),
            tokens: Ptr::NULL,
            width: op.table.cols() as u32,
        };
        Ok(Box::new(DeviceEmbed { kernel: loader.kernel("embed", "embed")?, parameters }))
    }
}

impl DeviceOp for DeviceEmbed {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let grid = [step.rows(Rows::Tokens), self.parameters.table.strip_tiles, 1];
        let parameters = Parameters { tokens: step.token_ids(), ..self.parameters };
        step.launch(self.kernel, Launch::new(grid, 32), &parameters)
    }
}
