//! Launches kernels/cuda/rows/norm.cu.

use ninfer_program::{Norm, Rows};

use crate::CudaError;
use crate::driver::{Kernel, Ptr};
use crate::launch::Launch;
use crate::loader::{Loader, View};
use crate::step::{DeviceOp, Step};

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    input: View,
    output: View,
    weight: Ptr,
    bias: Ptr,
    epsilon: f32,
    width: u32,
    centred: u32,
}

struct DeviceNorm {
    kernel: Kernel,
    rows: Rows,
    parameters: Parameters,
}

pub(crate) fn norm(loader: &mut Loader, op: &Norm) -> Result<Box<dyn DeviceOp>, CudaError> {
    let input = loader.buffer(op.input);
    let parameters = Parameters {
        input: loader.view(op.input.columns(0)),
        output: loader.view(op.output),
        weight: loader.constant(&op.norm.weight)?,
        bias: op.bias.as_ref().map_or(Ok(Ptr::NULL), |bias| loader.constant(bias))?,
        epsilon: op.norm.epsilon,
        width: input.width,
        centred: op.centred.into(),
    };
    let kernel = loader.kernel("rows-norm", "rows_norm")?;
    Ok(Box::new(DeviceNorm { kernel, rows: input.rows, parameters }))
}

impl DeviceOp for DeviceNorm {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        step.launch(self.kernel, Launch::new([step.rows(self.rows), 1, 1], 256), &self.parameters)
    }
}
