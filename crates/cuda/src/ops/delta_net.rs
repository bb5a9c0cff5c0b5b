//! Launches kernels/cuda/delta_net.

use ninfer_program::{DeltaNet, HeadOrder, Op, Program};

use crate::CudaError;
use crate::driver::{CudaStream, Kernel, KernelParameters, LaunchConfig, Ptr, View};
use crate::loader::Loader;
use crate::pool::DevicePool;
use crate::step::{CardStep, DeviceOp, LoadedOp};
use crate::tables::{CHUNK_TOKENS, DeviceTable, max_chunks};

/// The value rows of a state that one block of the scan owns.
const SCAN_ROWS: usize = 64;
/// `Solved` of chunk.cuh: two half-precision matrices and two vectors.
const SOLVED_BYTES: usize = 2 * 2 * CHUNK_TOKENS * CHUNK_TOKENS + 2 * 4 * CHUNK_TOKENS;

/// The size that the kernels pad keys and values to.
fn width(op: &DeltaNet) -> usize {
    op.key_dim.max(op.value_dim).next_multiple_of(128)
}

/// One value head's part of a slot: its state, the convolution's history, its backlog and its journal.
/// Each head has its own copy of the history, so heads that share a key head need not wait for each other.
fn head_bytes(op: &DeltaNet, drafts: usize) -> usize {
    let width = width(op);
    // `Entry` of decode.cu.
    let journal_bytes = drafts * (update_bytes(width) + 4 * 3 * width);
    // Whole cache lines keep the next head's state aligned.
    (4 * width * (width + 3 * (op.taps() - 1)) + backlog_bytes(width) + journal_bytes)
        .next_multiple_of(128)
}

/// `Backlog` of decode.cu.
fn backlog_bytes(width: usize) -> usize {
    3 * update_bytes(width) + 16
}

/// `Update` of decode.cu.
fn update_bytes(width: usize) -> usize {
    4 * 2 * width + 16
}

/// The state slots. Each holds every layer, so that a snapshot is one copy.
pub(crate) struct StateSlots {
    pub(crate) pool: DevicePool,
    /// How much of each slot belongs to the layers that have been loaded so far.
    assigned_bytes: usize,
}

impl StateSlots {
    pub(crate) fn new(program: &Program, loader: &mut Loader) -> Self {
        let layers = program.ops().iter().map(|op| match op {
            Op::DeltaNet(op) => op.value_heads * head_bytes(op, loader.capacity.drafts),
            _ => 0,
        });
        let bytes = layers.sum();
        Self { pool: DevicePool::new(loader, loader.capacity.slots, bytes), assigned_bytes: 0 }
    }

    pub(crate) fn copy(&self, stream: &CudaStream, from: u32, to: u32) -> Result<(), CudaError> {
        if from == to || self.pool.bytes == 0 {
            return Ok(());
        }
        stream.copy(self.pool.at(to), self.pool.at(from), self.pool.bytes)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct DeltaNetParameters {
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
    head_values: u32,
    norm_epsilon: f32,
    length_epsilon: f32,
}

// SAFETY: it mirrors `Parameters` of delta_net.cuh, its scratch memory is sized for the capacity, and
// the step's rules keep the slots in range.
unsafe impl KernelParameters for DeltaNetParameters {}

struct DeviceDeltaNet {
    decode: Kernel<DeltaNetParameters>,
    verify: Kernel<DeltaNetParameters>,
    convolve: Kernel<DeltaNetParameters>,
    solve: Kernel<DeltaNetParameters>,
    scan: Kernel<DeltaNetParameters>,
    epilogue: Kernel<DeltaNetParameters>,
    parameters: DeltaNetParameters,
    width: usize,
    drafts: u32,
    /// Where kernels overlap, idle blocks leave the next kernel the same room on every
    /// multiprocessor. Its blocks would otherwise crowd onto the empty ones.
    min_blocks: u32,
}

pub(crate) fn delta_net(loader: &mut Loader, op: &DeltaNet, slots: &mut StateSlots) -> LoadedOp {
    let width = width(op);
    let chunks = max_chunks(&loader.capacity);
    let convolved_bytes = (2 * op.key_heads + op.value_heads) * CHUNK_TOKENS * width * 2;
    let [convolved, solved] = loader.scratch_parts([
        chunks.saturating_mul(convolved_bytes),
        chunks.saturating_mul(op.value_heads * SOLVED_BYTES),
    ]);
    let first = slots.pool.start.offset(slots.assigned_bytes);
    slots.assigned_bytes += op.value_heads * head_bytes(op, loader.capacity.drafts);
    let parameters = DeltaNetParameters {
        qkv: loader.view(op.qkv),
        z: loader.view(op.z),
        a: loader.view(op.a),
        b: loader.view(op.b),
        output: loader.view(op.output.columns(0)),
        states: View { first, stride: slots.pool.bytes as u64 / 4 },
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
        head_values: (head_bytes(op, loader.capacity.drafts) / 4) as u32,
        norm_epsilon: op.norm.epsilon,
        length_epsilon: DeltaNet::LENGTH_EPSILON,
    };
    let kernel = |unit, name| loader.kernel(unit, &format!("delta_{name}_{width}"));
    let taps = op.taps().next_multiple_of(4);
    let convolving = |unit, name| loader.kernel(unit, &format!("delta_{name}_{width}_{taps}"));
    Ok(Box::new(DeviceDeltaNet {
        decode: convolving("delta-decode", "decode")?,
        verify: convolving("delta-decode", "verify")?,
        convolve: convolving("delta-chunk", "convolve")?,
        solve: kernel("delta-chunk", "solve")?,
        scan: kernel("delta-scan", "scan")?,
        epilogue: kernel("delta-chunk", "epilogue")?,
        parameters,
        width,
        drafts: loader.capacity.drafts as u32,
        min_blocks: if loader.card.capabilities.coresident_decode {
            loader.card.multiprocessors
        } else {
            1
        },
    }))
}

impl DeviceDeltaNet {
    /// Launches decode.cu for spans of up to `longest` tokens.
    fn launch_recurrent(
        &self,
        step: &CardStep,
        spans: DeviceTable,
        longest: u32,
        plain: bool,
    ) -> Result<(), CudaError> {
        if spans.count == 0 {
            return Ok(());
        }
        let heads = self.parameters.value_heads;
        let blocks = if spans.count == 1 { heads.max(self.min_blocks) } else { heads };
        let kernel = if plain { &self.decode } else { &self.verify };
        let updates = if plain { 0 } else { self.drafts };
        // Shared memory has a `Token` for each token, and the accepted drafts' updates or the backlog.
        let replayed = (updates as usize * update_bytes(self.width)).max(backlog_bytes(self.width));
        let bytes = longest * (4 * 4 * self.width as u32 + 16) + replayed as u32;
        let launch = LaunchConfig::new([blocks, spans.count, 1], 512).shared(bytes);
        step.launch(kernel, launch, &DeltaNetParameters { spans: spans.ptr, ..self.parameters })
    }

    fn launch_chunked(&self, step: &CardStep) -> Result<(), CudaError> {
        let spans = step.tables.prefill_spans;
        let chunks = step.tables.chunks;
        let parameters =
            DeltaNetParameters { spans: spans.ptr, chunks: chunks.ptr, ..self.parameters };
        let DeltaNetParameters { key_heads, value_heads, value_dim, .. } = parameters;

        // The scan and decode.cu read the state before `await_inputs`, so the kernel after one that
        // writes the state must not overlap it.
        self.launch_recurrent(step, step.tables.replays, 0, false)?;
        let first = step.without_overlap();
        let grid = [chunks.count * (2 * key_heads + value_heads), 1, 1];
        first.launch(&self.convolve, LaunchConfig::new(grid, self.width as u32), &parameters)?;
        let launch = LaunchConfig::new([chunks.count, value_heads.div_ceil(4), 1], 128);
        step.launch(&self.solve, launch, &parameters)?;
        // As scan.cu's `Stage` and `stage_count` have it.
        let stage_bytes = 2 * CHUNK_TOKENS * (2 * self.width + SCAN_ROWS) + SOLVED_BYTES;
        let stages = if self.width == 128 { 4 } else { 2 };
        let grid = [value_dim.div_ceil(SCAN_ROWS as u32), value_heads, spans.count];
        let launch = LaunchConfig::new(grid, 128).shared((stages * stage_bytes) as u32);
        step.launch(&self.scan, launch, &parameters)?;
        let launch = LaunchConfig::new([chunks.count * value_heads, 1, 1], 256);
        step.launch(&self.epilogue, launch, &parameters)?;
        self.launch_recurrent(&step.without_overlap(), step.tables.tails, self.drafts, false)
    }
}

impl DeviceOp for DeviceDeltaNet {
    fn launch(&self, step: &CardStep) -> Result<(), CudaError> {
        let shape = step.tables.shape;
        self.launch_recurrent(step, step.tables.decode_spans, shape.longest, shape.plain)?;
        if step.tables.prefill_spans.count > 0 {
            self.launch_chunked(step)?;
        }
        Ok(())
    }
}
