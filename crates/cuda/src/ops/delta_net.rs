//! Launches kernels/cuda/delta_net.

use ninfer_program::{DeltaNet, HeadOrder, Op, Program};

use crate::CudaError;
use crate::driver::{Kernel, Ptr, Stream};
use crate::launch::Launch;
use crate::loader::{Loader, View};
use crate::step::{DeviceOp, Step};
use crate::tables::{CHUNK_TOKENS, most_chunks};

/// The value rows of a state that one block of the scan owns.
const SCAN_ROWS: usize = 64;
/// `Solved` of chunk.cuh: two half-precision matrices and two vectors.
const SOLVED_BYTES: usize = 2 * 2 * CHUNK_TOKENS * CHUNK_TOKENS + 2 * 4 * CHUNK_TOKENS;

/// The size that the kernels pad keys and values to.
fn width(op: &DeltaNet) -> usize {
    op.key_dim.max(op.value_dim).next_multiple_of(128)
}

/// One value head's state, then its own copy of the convolution's last queries, keys and values, so
/// that heads that share a key head need not wait for each other.
fn head_bytes(op: &DeltaNet) -> usize {
    4 * width(op) * (width(op) + 3 * (op.taps() - 1))
}

/// The state slots. Each holds every layer, so that a snapshot is one copy.
pub(crate) struct Slots {
    start: Ptr,
    slot_bytes: usize,
    assigned_bytes: usize,
}

impl Slots {
    pub(crate) fn new(program: &Program, loader: &mut Loader) -> Self {
        let layers = program.ops().iter().map(|op| match op {
            Op::DeltaNet(op) => op.value_heads * head_bytes(op),
            _ => 0,
        });
        let slot_bytes: usize = layers.sum();
        let start = loader.alloc(slot_bytes.saturating_mul(loader.capacity.slots));
        Self { start, slot_bytes, assigned_bytes: 0 }
    }

    pub(crate) fn copy(&self, stream: &Stream, from: u32, to: u32) -> Result<(), CudaError> {
        if from == to || self.slot_bytes == 0 {
            return Ok(());
        }
        let slot = |slot: u32| self.start.offset(slot as usize * self.slot_bytes);
        stream.copy(slot(to), slot(from), self.slot_bytes)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    qkv: View,
    z: View,
    a: View,
    b: View,
    output: View,
    /// This layer's part of each slot.
    states: View,
    convolution: Ptr,
    decay: Ptr,
    dt_bias: Ptr,
    norm: Ptr,
    /// Each chunk's convolved queries, keys and values, in half precision.
    convolved: Ptr,
    solved: Ptr,
    spans: Ptr,
    chunks: Ptr,
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
    taps: u32,
    tiled: u32,
    norm_epsilon: f32,
    length_epsilon: f32,
}

struct DeviceDeltaNet {
    token: Kernel,
    convolve: Kernel,
    solve: Kernel,
    scan: Kernel,
    finish: Kernel,
    parameters: Parameters,
    width: usize,
    /// Where kernels overlap, idle blocks leave the next kernel the same room on every
    /// multiprocessor. Its blocks would otherwise crowd onto the empty ones.
    least_blocks: u32,
}

pub(crate) fn delta_net(
    loader: &mut Loader,
    op: &DeltaNet,
    slots: &mut Slots,
) -> Result<Box<dyn DeviceOp>, CudaError> {
    let (width, chunks) = (width(op), most_chunks(&loader.capacity));
    let convolved_bytes = (2 * op.key_heads + op.value_heads) * CHUNK_TOKENS * width * 2;
    let [convolved, solved] = loader.scratch_parts(
        [convolved_bytes, op.value_heads * SOLVED_BYTES].map(|bytes| bytes.saturating_mul(chunks)),
    );
    let first = slots.start.offset(slots.assigned_bytes);
    slots.assigned_bytes += op.value_heads * head_bytes(op);
    let parameters = Parameters {
        qkv: loader.view(op.qkv),
        z: loader.view(op.z),
        a: loader.view(op.a),
        b: loader.view(op.b),
        output: loader.view(op.output.columns(0)),
        states: View { first, stride: slots.slot_bytes as u64 / 4 },
        convolution: loader.constant(&op.convolution)?,
        decay: loader.constant(&op.decay)?,
        dt_bias: loader.constant(&op.dt_bias)?,
        norm: loader.constant(&op.norm.weight)?,
        convolved,
        solved,
        spans: Ptr::NULL,
        chunks: Ptr::NULL,
        key_heads: op.key_heads as u32,
        value_heads: op.value_heads as u32,
        key_dim: op.key_dim as u32,
        value_dim: op.value_dim as u32,
        taps: op.taps() as u32,
        tiled: u32::from(op.head_order == HeadOrder::Tiled),
        norm_epsilon: op.norm.epsilon,
        length_epsilon: DeltaNet::LENGTH_EPSILON,
    };
    let kernel = |module, name| loader.kernel(module, &format!("delta_{name}_{width}"));
    let taps = op.taps().next_multiple_of(4);
    let convolving = |module, name| loader.kernel(module, &format!("delta_{name}_{width}_{taps}"));
    Ok(Box::new(DeviceDeltaNet {
        token: convolving("delta-token", "token")?,
        convolve: convolving("delta-chunk", "convolve")?,
        solve: kernel("delta-chunk", "solve")?,
        scan: kernel("delta-scan", "scan")?,
        finish: kernel("delta-chunk", "finish")?,
        parameters,
        width,
        least_blocks: if loader.card.sm == 90 { loader.card.multiprocessors } else { 1 },
    }))
}

impl DeviceDeltaNet {
    fn launch_runs(&self, step: &Step) -> Result<(), CudaError> {
        let (runs, chunks) = (step.tables.runs, step.tables.chunks);
        let parameters = Parameters { spans: runs.ptr, chunks: chunks.ptr, ..self.parameters };
        let Parameters { key_heads, value_heads, value_dim, .. } = parameters;

        let grid = [chunks.count * (2 * key_heads + value_heads), 1, 1];
        step.launch(self.convolve, Launch::new(grid, self.width as u32), &parameters)?;
        let launch = Launch::new([chunks.count, value_heads.div_ceil(4), 1], 128);
        step.launch(self.solve, launch, &parameters)?;
        // As scan.cu's `Stage` and `stage_count` have it.
        let stage_bytes = 2 * CHUNK_TOKENS * (2 * self.width + SCAN_ROWS) + SOLVED_BYTES;
        let stages = if self.width == 128 { 4 } else { 2 };
        let grid = [value_dim.div_ceil(SCAN_ROWS as u32), value_heads, runs.count];
        let launch = Launch::new(grid, 128).shared((stages * stage_bytes) as u32);
        step.launch(self.scan, launch, &parameters)?;
        step.launch(self.finish, Launch::new([chunks.count * value_heads, 1, 1], 256), &parameters)
    }
}

impl DeviceOp for DeviceDeltaNet {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let singles = step.tables.singles;
        if singles.count > 0 {
            let heads = self.parameters.value_heads;
            let blocks = if singles.count == 1 { heads.max(self.least_blocks) } else { heads };
            let launch = Launch::new([blocks, singles.count, 1], 512);
            step.launch(self.token, launch, &Parameters { spans: singles.ptr, ..self.parameters })?;
        }
        if step.tables.runs.count > 0 {
            self.launch_runs(step)?;
        }
        Ok(())
    }
}
