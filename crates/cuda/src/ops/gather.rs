//! Launches kernels/cuda/rows/gather.cu.

use ninfer_program::{Gather, GatherRows};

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
    recalls: Ptr,
    width: u32,
    group: u32,
}

struct DeviceGather {
    kernel: Kernel,
    take: GatherRows,
    parameters: Parameters,
}

pub(crate) fn gather(loader: &mut Loader, op: &Gather) -> Result<Box<dyn DeviceOp>, CudaError> {
    let [input, output] = [op.input, op.output].map(|buffer| loader.view(buffer.columns(0)));
    let width = loader.buffer(op.input).width;
    let group = loader.buffer(op.output).width / width;
    Ok(Box::new(DeviceGather {
        kernel: loader.kernel("rows-gather", "rows_gather")?,
        take: op.rows,
        parameters: Parameters {
            input,
            output,
            picks: Ptr::NULL,
            recalls: Ptr::NULL,
            width,
            group,
        },
    }))
}

impl DeviceOp for DeviceGather {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let (picks, recalls) = (step.tables.picks, step.tables.recalls);
        let (rows, parameters) = match self.take {
            GatherRows::Logits { .. } => {
                (picks.count, Parameters { picks: picks.ptr, ..self.parameters })
            }
            GatherRows::PreviousHidden => {
                (recalls.count, Parameters { recalls: recalls.ptr, ..self.parameters })
            }
        };
        let blocks = (parameters.group * parameters.width).div_ceil(THREADS);
        step.launch(self.kernel, Launch::new([rows, blocks, 1], THREADS), &parameters)
    }
}
