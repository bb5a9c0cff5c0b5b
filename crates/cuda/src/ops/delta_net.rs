//! Launches kernels/cuda/delta_net.

use ninfer_program::{DeltaNet, HeadOrder, Op, Program};

use crate::CudaError;
use crate::driver::{Kernel, Ptr, Stream};
use crate::launch::Launch;
use crate::loader::{Loader, View};
use crate::spill::Pool;
use crate::step::{DeviceOp, Step};
use crate::tables::{CHUNK_TOKENS, Table, most_chunks};

/// The value rows of a state that one block of the scan owns.
const SCAN_ROWS: usize = 64;
/// `Solved` of chunk.cuh: two half-precision matrices and two vectors.
const SOLVED_BYTES: usize = 2 * 2 * CHUNK_TOKENS * CHUNK_TOKENS + 2 * 4 * CHUNK_TOKENS;

/// The size that the kernels pad keys and values to.
fn width(op: &DeltaNet) -> usize {
    op.key_dim.max(op.value_dim).next_multiple_of(128)
}

/// One value head's state, then its own copy of the convolution's last queries, keys and values, so
/// that heads that share a key head need not wait for each other, and then its journal.
fn head_bytes(op: &DeltaNet, drafts: usize) -> usize {
    let width = width(op);
    // `Entry` of token.cu. Whole cache lines keep the next head's state aligned.
    let journal_bytes = (drafts * (update_bytes(width) + 4 * 3 * width)).next_multiple_of(128);
    4 * width * (width + 3 * (op.taps() - 1)) + journal_bytes
}

/// `Update` of token.cu.
fn update_bytes(width: usize) -> usize {
    4 * 2 * width + 16
}

/// The state slots. Each holds every layer, so that a snapshot is one copy.
pub(crate) struct Slots {
    pub(crate) pool: Pool,
    assigned_bytes: usize,
}

impl Slots {
    pub(crate) fn new(program: &Program, loader: &mut Loader) -> Self {
        let layers = program.ops().iter().map(|op| match op {
            Op::DeltaNet(op) => op.value_heads * head_bytes(op, loader.capacity.drafts),
            _ => 0,
        });
        let bytes = layers.sum();
        Self { pool: Pool::new(loader, loader.capacity.slots, bytes), assigned_bytes: 0 }
    }

    pub(crate) fn copy(&self, stream: &Stream, from: u32, to: u32) -> Result<(), CudaError> {
        if from == to || self.pool.bytes == 0 {
            return Ok(());
        }
        stream.copy(self.pool.at(to), self.pool.at(from), self.pool.bytes)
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
    head_values: u32,
    norm_epsilon: f32,
    length_epsilon: f32,
}

struct DeviceDeltaNet {
    token: Kernel,
    tokens: Kernel,
    convolve: Kernel,
    solve: Kernel,
    scan: Kernel,
    finish: Kernel,
    parameters: Parameters,
    width: usize,
    drafts: u32,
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
    let first = slots.pool.start.offset(slots.assigned_bytes);
    slots.assigned_bytes += op.value_heads * head_bytes(op, loader.capacity.drafts);
    let parameters = Parameters {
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
    let kernel = |module, name| loader.kernel(module, &format!("delta_{name}_{width}"));
    let taps = op.taps().next_multiple_of(4);
    let convolving = |module, name| loader.kernel(module, &format!("delta_{name}_{width}_{taps}"));
    Ok(Box::new(DeviceDeltaNet {
        token: convolving("delta-token", "token")?,
        tokens: convolving("delta-token", "tokens")?,
        convolve: convolving("delta-chunk", "convolve")?,
        solve: kernel("delta-chunk", "solve")?,
        scan: kernel("delta-scan", "scan")?,
        finish: kernel("delta-chunk", "finish")?,
        parameters,
        width,
        drafts: loader.capacity.drafts as u32,
        least_blocks: if loader.card.capabilities.coresident_decode {
            loader.card.multiprocessors
        } else {
            1
        },
    }))
}

impl DeviceDeltaNet {
    /// Launches token.cu for spans of up to `longest` tokens.
    fn launch_briefs(
        &self,
        step: &Step,
        spans: Table,
        longest: u32,
        plain: bool,
    ) -> Result<(), CudaError> {
        if spans.count == 0 {
            return Ok(());
        }
        let heads = self.parameters.value_heads;
        let blocks = if spans.count == 1 { heads.max(self.least_blocks) } else { heads };
        let (kernel, updates) = if plain { (self.token, 0) } else { (self.tokens, self.drafts) };
        // A `Token` each, and the `Update`s.
        let bytes =
            longest * (4 * 4 * self.width as u32 + 16) + updates * update_bytes(self.width) as u32;
        let launch = Launch::new([blocks, spans.count, 1], 512).shared(bytes);
        step.launch(kernel, launch, &Parameters { spans: spans.ptr, ..self.parameters })
    }

    fn launch_runs(&self, step: &Step) -> Result<(), CudaError> {
        let (runs, chunks) = (step.tables.runs, step.tables.chunks);
        let parameters = Parameters { spans: runs.ptr, chunks: chunks.ptr, ..self.parameters };
        let Parameters { key_heads, value_heads, value_dim, .. } = parameters;

        // The scan and token.cu read the state early, so whatever wrote it must have ended.
        self.launch_briefs(step, step.tables.replays, 0, false)?;
        let first = if step.tables.replays.count > 0 { step.in_turn() } else { *step };
        let grid = [chunks.count * (2 * key_heads + value_heads), 1, 1];
        first.launch(self.convolve, Launch::new(grid, self.width as u32), &parameters)?;
        let launch = Launch::new([chunks.count, value_heads.div_ceil(4), 1], 128);
        step.launch(self.solve, launch, &parameters)?;
        // As scan.cu's `Stage` and `stage_count` have it.
        let stage_bytes = 2 * CHUNK_TOKENS * (2 * self.width + SCAN_ROWS) + SOLVED_BYTES;
        let stages = if self.width == 128 { 4 } else { 2 };
        let grid = [value_dim.div_ceil(SCAN_ROWS as u32), value_heads, runs.count];
        let launch = Launch::new(grid, 128).shared((stages * stage_bytes) as u32);
        step.launch(self.scan, launch, &parameters)?;
        step.launch(
            self.finish,
            Launch::new([chunks.count * value_heads, 1, 1], 256),
            &parameters,
        )?;
        self.launch_briefs(&step.in_turn(), step.tables.tails, self.drafts, false)
    }
}

impl DeviceOp for DeviceDeltaNet {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let shape = step.tables.shape;
        self.launch_briefs(step, step.tables.briefs, shape.longest, shape.plain)?;
        if step.tables.runs.count > 0 {
            self.launch_runs(step)?;
        }
        Ok(())
    }
}
