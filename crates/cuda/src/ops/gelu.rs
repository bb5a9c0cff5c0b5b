//! Launches kernels/cuda/rows/gelu.cu, after a Linear has stored its products.

use ninfer_program::{Epilogue, Linear};

use crate::CudaError;
use crate::driver::{Kernel, KernelParameters, LaunchConfig, Ptr};
use crate::loader::{Activation, Loader};
use crate::step::{CardStep, DeviceOp};

const THREADS: u32 = 256;

#[derive(Clone, Copy)]
#[repr(C)]
struct GeluParameters {
    values: Ptr,
    /// The number of values, over four.
    quads: u64,
    by_tanh: u32,
}

// SAFETY: it mirrors `Parameters` of gelu.cu, and counts only the step's rows.
unsafe impl KernelParameters for GeluParameters {}

struct DeviceGelu {
    kernel: Kernel<GeluParameters>,
    output: Activation,
    by_tanh: bool,
}

/// The epilogue of `op`, if that is a GELU.
pub(crate) fn gelu(loader: &Loader, op: &Linear) -> Result<Option<Box<dyn DeviceOp>>, CudaError> {
    if !matches!(op.epilogue, Epilogue::Gelu | Epilogue::GeluTanh) {
        return Ok(None);
    }
    Ok(Some(Box::new(DeviceGelu {
        kernel: loader.kernel("rows-gelu", "rows_gelu")?,
        output: loader.buffer(op.output),
        by_tanh: op.epilogue == Epilogue::GeluTanh,
    })))
}

impl DeviceOp for DeviceGelu {
    fn launch(&self, step: &CardStep) -> Result<(), CudaError> {
        let quads = u64::from(step.rows(self.output.rows)) * u64::from(self.output.stride / 4);
        let parameters =
            GeluParameters { values: self.output.ptr, quads, by_tanh: self.by_tanh.into() };
        let launch = LaunchConfig::new([quads.div_ceil(THREADS.into()) as u32, 1, 1], THREADS);
        step.launch(&self.kernel, launch, &parameters)
    }
}
