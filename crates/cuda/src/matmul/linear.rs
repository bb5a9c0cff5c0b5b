//! Launches kernels/cuda/linear/: one kernel for a few tokens, and for more, one that narrows the
//! input and one that multiplies by patches.

use ninfer_program::{Linear, Rows};

use super::layout::{TILE_COLS, TILE_ROWS};
use super::products::{self, Pass, Products};
use super::tiling::{self, FEW_WARPS, PatchShape};
use super::{Loaded, Weights};
use crate::CudaError;
use crate::driver::{Kernel, Ptr};
use crate::launch::{Card, Launch};
use crate::loader::{Loader, View};
use crate::step::{DeviceOp, Step};

/// In a block of narrow.cu or swiglu.cu.
const THREADS: u32 = 256;
const PATCH_WARPS: usize = 8;
/// What each warp of few.cu keeps prefetched: a few microseconds of the card's reading in all.
const LEAD_BYTES: u32 = 6 << 10;

#[derive(Clone, Copy)]
#[repr(C)]
struct Input {
    rows: View,
    norm: Ptr,
    epsilon: f32,
    cols: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct FewParameters {
    products: Products,
    input: Input,
    lead_bytes: u32,
    release_bytes: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct NarrowParameters {
    input: Input,
    panels: Ptr,
    panel_tokens: u32,
    padded_cols: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PatchParameters {
    products: Products,
    panels: Ptr,
    parts: Ptr,
    arrivals: Ptr,
    shared_bytes: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct SwiGluParameters {
    output: View,
    up: View,
    width: u32,
}

struct DeviceLinear {
    card: Card,
    rows: Rows,
    input: Input,
    passes: Vec<Pass>,
    few: Kernel,
    narrow: Kernel,
    swiglu: Option<(Kernel, SwiGluParameters)>,
    /// As many shapes as the capacity needs.
    patches: Vec<(&'static PatchShape, Kernel)>,
    panels: Ptr,
    parts: Ptr,
    arrivals: Ptr,
}

impl Weights {
    pub(crate) fn linear(&mut self, loader: &mut Loader, op: &Linear) -> Loaded {
        let (card, buffer) = (*loader.card, loader.buffer(op.input));
        let (norm, epsilon) = match &op.norm {
            Some(norm) => (loader.constant(&norm.weight)?, norm.epsilon),
            None => (Ptr::NULL, 0.0),
        };
        let input =
            Input { rows: loader.view(op.input.columns(0)), norm, epsilon, cols: buffer.width };

        let (tokens, shapes) = (loader.capacity.rows(buffer.rows), tiling::patch_shapes(&card));
        let (mut patches, mut panel_tokens, mut part_values) = (Vec::new(), 1, 0);
        for shape in shapes {
            patches.push((shape, loader.kernel(shape.name, shape.name)?));
            panel_tokens = shape.tokens as usize;
            let patch = shape.strips as usize * TILE_ROWS * panel_tokens;
            part_values = part_values.max(2 * shape.blocks(&card) as usize * patch);
            if panel_tokens >= tokens {
                break;
            }
        }
        let panel_bytes = 2 * panel_tokens * (buffer.width as usize).next_multiple_of(TILE_COLS);
        let (output, apart) = (loader.view(op.output.columns(0)), products::gates_apart(op));
        let [panels, parts, up] = loader.scratch_parts([
            tokens.div_ceil(panel_tokens).saturating_mul(panel_bytes),
            4 * part_values,
            if apart { tokens.saturating_mul(4 * output.stride as usize) } else { 0 },
        ]);
        let (up, width) = (View { first: up, ..output }, op.output_width() as u32);
        let swiglu = apart.then(|| loader.kernel("linear_swiglu", "linear_swiglu")).transpose()?;
        let blocks = shapes.iter().map(|shape| shape.blocks(&card) as usize).max().unwrap_or(0);
        Ok(Box::new(DeviceLinear {
            card,
            rows: buffer.rows,
            input,
            passes: products::passes(self, loader, op, up)?,
            few: loader.kernel("linear_few", "linear_few")?,
            narrow: loader.kernel("linear_narrow", "linear_narrow")?,
            swiglu: swiglu.map(|kernel| (kernel, SwiGluParameters { output, up, width })),
            patches,
            panels,
            parts,
            arrivals: *self.arrivals.get_or_insert_with(|| loader.alloc(4 * PATCH_WARPS * blocks)),
        }))
    }
}

impl DeviceOp for DeviceLinear {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let tokens = step.rows(self.rows);
        let holds = |(shape, _): &&(&PatchShape, _)| shape.tokens >= tokens;
        let (shape, kernel) =
            *self.patches.iter().find(holds).or(self.patches.last()).expect("there is a shape");
        let mut narrowed = false;
        for pass in &self.passes {
            if let Some((shares, shared)) = tiling::few(&self.card, &pass.matrices, tokens) {
                let (products, grid) = pass.shared_out(&shares, tokens);
                let parameters = FewParameters {
                    products,
                    input: self.input,
                    lead_bytes: LEAD_BYTES,
                    release_bytes: LEAD_BYTES,
                };
                let launch = Launch::new(grid, 32 * FEW_WARPS).shared(shared);
                step.launch(self.few, launch, &parameters)?;
                continue;
            }
            if !std::mem::replace(&mut narrowed, true) {
                self.narrow(step, shape, tokens)?;
            }
            let shares = shape.shares(&self.card, &pass.matrices, tokens);
            let (products, grid) = pass.shared_out(&shares, tokens);
            let Self { panels, parts, arrivals, .. } = *self;
            let shared_bytes = tiling::shared_bytes(&self.card, shape.resident);
            let parameters = PatchParameters { products, panels, parts, arrivals, shared_bytes };
            step.launch(
                kernel,
                Launch::new(grid, shape.threads).shared(shared_bytes),
                &parameters,
            )?;
        }
        self.swiglu.map_or(Ok(()), |(kernel, parameters)| {
            let grid = [tokens, parameters.width.div_ceil(THREADS), 1];
            step.launch(kernel, Launch::new(grid, THREADS), &parameters)
        })
    }
}

impl DeviceLinear {
    fn narrow(&self, step: &Step, shape: &PatchShape, tokens: u32) -> Result<(), CudaError> {
        let padded_cols = self.input.cols.next_multiple_of(TILE_COLS as u32);
        // Blocks that share a token each find its norm, so they share only on an idle card.
        let sharers =
            (4 * self.card.multiprocessors / tokens).clamp(1, padded_cols.div_ceil(8 * THREADS));
        let Self { input, panels, .. } = *self;
        let parameters =
            NarrowParameters { input, panels, panel_tokens: shape.tokens, padded_cols };
        step.launch(self.narrow, Launch::new([tokens, sharers, 1], THREADS), &parameters)
    }
}
