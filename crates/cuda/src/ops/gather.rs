//! Launches kernels/cuda/select/gather.cu.

use ninfer_program::Gather;

use crate::CudaError;
use crate::driver::{Kernel, Ptr};
use crate::launch::Launch;
use crate::loader::{Loader, View};
use crate::step::{DeviceOp, Step};

const THREADS: u32 = 256;

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    input: View,
    output: View,
    picks: Ptr,
}

struct DeviceGather {
    kernel: Kernel,
    parameters: Parameters,
}

pub(crate) fn gather(loader: &mut Loader, op: &Gather) -> Result<Box<dyn DeviceOp>, CudaError> {
    let [input, output] = [op.input, op.output].map(|buffer| loader.view(buffer.columns(0)));
    let parameters = Parameters { input, output, picks: Ptr::NULL };
    Ok(Box::new(DeviceGather { kernel: loader.kernel("gather", "gather")?, parameters }))
}

impl DeviceOp for DeviceGather {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let picks = step.tables.picks;
        let blocks = (self.parameters.output.stride as u32).div_ceil(4 * THREADS);
        let launch = Launch::new([picks.count, blocks, 1], THREADS);
        step.launch(self.kernel, launch, &Parameters { picks: picks.ptr, ..self.parameters })
    }
}
