//! A SwiGLU and the Linear that alone reads it. The first writes its results as the second's packed
//! input, which saves a kernel and a trip through memory in single precision.

use ninfer_program::{Buffer, Epilogue, Linear, Op};

use super::layout::TILE_COLS;
use super::linear::{DeviceLinear, packed_input_bytes};
use super::matrix_set::is_unfused_swiglu;
use super::weights::DeviceWeights;
use crate::CudaError;
use crate::loader::Loader;
use crate::step::{CardStep, DeviceOp, LoadedOp};

pub(crate) struct MlpPair<'a> {
    pub(crate) gate_up: &'a Linear,
    down: &'a Linear,
}

impl<'a> MlpPair<'a> {
    /// The first two of `ops`, if they are such a pair.
    pub(crate) fn at_start_of(ops: &'a [Op]) -> Option<Self> {
        let [Op::Linear(gate_up), Op::Linear(down), later @ ..] = ops else { return None };
        let fits = gate_up.epilogue == Epilogue::SwiGlu
            && !is_unfused_swiglu(gate_up)
            && !is_unfused_swiglu(down)
            && gate_up.output_width().is_multiple_of(TILE_COLS)
            && down.input == gate_up.output
            && down.norm.is_none();
        (fits && !is_read(gate_up.output, later)).then_some(Self { gate_up, down })
    }

    pub(crate) fn load(&self, loader: &mut Loader, weights: &mut DeviceWeights) -> LoadedOp {
        // The second op's packed input is at the start of scratch memory.
        let reserved_bytes = packed_input_bytes(loader, self.down);
        let gate_up = DeviceLinear::load(loader, weights, self.gate_up, reserved_bytes)?;
        let down = DeviceLinear::load(loader, weights, self.down, 0)?;
        Ok(Box::new(DeviceMlp { gate_up, down }))
    }
}

/// Whether one of `ops` reads `buffer` before another replaces its contents.
fn is_read(buffer: Buffer, ops: &[Op]) -> bool {
    for op in ops {
        let (inputs, replaced) = op.buffers();
        if inputs.contains(&buffer) {
            return true;
        }
        if replaced == Some(buffer) {
            return false;
        }
    }
    false
}

struct DeviceMlp {
    gate_up: DeviceLinear,
    down: DeviceLinear,
}

impl DeviceOp for DeviceMlp {
    fn launch(&self, step: &CardStep) -> Result<(), CudaError> {
        // Quantising to FP8 or FP4 needs whole rows, which no block of the first op has.
        if self.gate_up.quantised(step).is_some() || self.down.quantised(step).is_some() {
            self.gate_up.launch(step)?;
            return self.down.launch(step);
        }
        let down_input = self.down.gemm_input(step);
        self.gate_up.launch_into(step, down_input)?;
        self.down.multiply(step, down_input, None)
    }
}
