//! Launches kernels/cuda/embed/embed.cu.

use std::slice;

use ninfer_program::Embed;

use super::layout::DeviceMatrix;
use super::packing::Packing;
use super::weights::DeviceWeights;
use crate::CudaError;
use crate::driver::{Kernel, KernelParameters, LaunchConfig, Ptr, View};
use crate::loader::Loader;
use crate::step::{CardStep, DeviceOp, LoadedOp};

#[derive(Clone, Copy)]
#[repr(C)]
struct EmbedParameters {
    table: DeviceMatrix,
    output: View,
    tokens: Ptr,
    width: u32,
}

// SAFETY: it mirrors `Parameters` of embed.cu, and the step's rules keep the tokens in range.
unsafe impl KernelParameters for EmbedParameters {}

struct DeviceEmbed {
    kernel: Kernel<EmbedParameters>,
    parameters: EmbedParameters,
}

pub(crate) fn embed(loader: &mut Loader, weights: &mut DeviceWeights, op: &Embed) -> LoadedOp {
    let parameters = EmbedParameters {
        table: weights.pack(loader, &Packing::stacked(slice::from_ref(&op.table)))?,
        output: loader.view(op.output.columns(0)),
        tokens: Ptr::NULL,
        width: op.table.cols() as u32,
    };
    Ok(Box::new(DeviceEmbed { kernel: loader.kernel("embed", "embed")?, parameters }))
}

impl DeviceOp for DeviceEmbed {
    fn launch(&self, step: &CardStep) -> Result<(), CudaError> {
        let tokens = step.tables.token_ids;
        let grid = [tokens.count, self.parameters.table.k_tiles, 1];
        let parameters = EmbedParameters { tokens: tokens.ptr, ..self.parameters };
        step.launch(&self.kernel, LaunchConfig::new(grid, 32), &parameters)
    }
}
