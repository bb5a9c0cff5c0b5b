//! Launches kernels/cuda/rows/gather.cu.

use ninfer_program::{Gather, GatherRows};

use crate::CudaError;
use crate::driver::{Kernel, KernelParameters, LaunchConfig, Ptr, View};
use crate::loader::Loader;
use crate::step::{CardStep, DeviceOp, LoadedOp};

const THREADS: u32 = 256;

#[derive(Clone, Copy)]
#[repr(C)]
struct GatherParameters {
    input: View,
    output: View,
    requests: Ptr,
    previous_rows: Ptr,
    width: u32,
    /// The input rows that make one output row.
    group: u32,
}

// SAFETY: it mirrors `Parameters` of gather.cu, and the step's rules keep the rows in range.
unsafe impl KernelParameters for GatherParameters {}

struct DeviceGather {
    kernel: Kernel<GatherParameters>,
    rows: GatherRows,
    parameters: GatherParameters,
}

pub(crate) fn gather(loader: &mut Loader, op: &Gather) -> LoadedOp {
    let width = loader.buffer(op.input).width;
    let parameters = GatherParameters {
        input: loader.view(op.input.columns(0)),
        output: loader.view(op.output.columns(0)),
        requests: Ptr::NULL,
        previous_rows: Ptr::NULL,
        width,
        group: loader.buffer(op.output).width / width,
    };
    let kernel = loader.kernel("rows-gather", "rows_gather")?;
    Ok(Box::new(DeviceGather { kernel, rows: op.rows, parameters }))
}

impl DeviceOp for DeviceGather {
    fn launch(&self, step: &CardStep) -> Result<(), CudaError> {
        let mut parameters = self.parameters;
        let rows = match self.rows {
            GatherRows::Logits { .. } => {
                parameters.requests = step.tables.requests.ptr;
                step.tables.requests.count
            }
            GatherRows::PreviousHidden => {
                parameters.previous_rows = step.tables.previous_rows.ptr;
                step.tables.previous_rows.count
            }
        };
        let blocks = (parameters.group * parameters.width).div_ceil(THREADS);
        step.launch(&self.kernel, LaunchConfig::new([rows, blocks, 1], THREADS), &parameters)
    }
}
