//! Launches kernels/cuda/linear/: one kernel for a few tokens, and for more, one that narrows the
//! input and one that multiplies by patches.

use ninfer_program::{Linear, Rows};

use super::layout::TILE_COLS;
use super::operands::Operands;
use super::products::{self, Panels, Pass, Products};
use super::quantised::QuantisedLinear;
use super::tiling::{self, FEW_WARPS, PatchShape};
use super::{Loaded, Weights};
use crate::CudaError;
use crate::driver::{Kernel, Ptr};
use crate::launch::{Card, Launch};
use crate::loader::{Loader, View};
use crate::step::{DeviceOp, Step};

/// In a block of narrow.cu, quantise.cu or swiglu.cu.
pub(super) const THREADS: u32 = 256;
/// What a block of narrow.cu takes of a row.
const NARROW_COLS: u32 = 24 * THREADS;
/// The most warps that multiply in a block of a patch kernel.
const PATCH_WARPS: usize = 16;
/// The weights that a multiprocessor has under way: its share of the memory's rate and latency.
const FEW_FLIGHT_BYTES: u32 = 70 << 10;
/// Less, since the inputs' copies share the queue.
const PATCH_FLIGHT_BYTES: u32 = 52 << 10;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Input {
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
    ring_bytes: u32,
    flight_bytes: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct NarrowParameters {
    input: Input,
    panels: Panels,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct PatchParameters {
    pub(super) products: Products,
    pub(super) panels: Ptr,
    pub(super) parts: Ptr,
    pub(super) arrivals: Ptr,
    pub(super) shared_bytes: u32,
    pub(super) flight_bytes: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct SwiGluParameters {
    output: View,
    up: View,
    width: u32,
}

pub(super) struct DeviceLinear {
    card: Card,
    rows: Rows,
    input: Input,
    passes: Vec<Pass>,
    quantised: Option<QuantisedLinear>,
    few: Kernel,
    /// Only cards with `tma_decode` have it.
    one: Option<Kernel>,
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
        Ok(Box::new(self.linear_after(loader, op, 0)?))
    }

    /// Loads the op with its scratch memory after the first `taken` bytes.
    pub(super) fn linear_after(
        &mut self,
        loader: &mut Loader,
        op: &Linear,
        taken: usize,
    ) -> Result<DeviceLinear, CudaError> {
        let (card, buffer) = (*loader.card, loader.buffer(op.input));
        let (norm, epsilon) = match &op.norm {
            Some(norm) => (loader.constant(&norm.weight)?, norm.epsilon),
            None => (Ptr::NULL, 0.0),
        };
        let input =
            Input { rows: loader.view(op.input.columns(0)), norm, epsilon, cols: buffer.width };

        let (tokens, shapes) = (loader.capacity.rows(buffer.rows), tiling::patch_shapes(&card));
        let blocks = card.multiprocessors as usize;
        let (mut patches, mut part_bytes) = (Vec::new(), 0);
        for shape in &shapes[..=tiling::choose(&card, tokens)] {
            patches.push((shape, loader.kernel(shape.name, shape.name)?));
            part_bytes = part_bytes.max(shape.part_bytes(&card));
        }
        let (output, apart) = (loader.view(op.output.columns(0)), products::gates_apart(op));
        let up_bytes = if apart { tokens.saturating_mul(4 * output.stride as usize) } else { 0 };
        let [_, up, panels, parts] =
            loader.scratch_parts([taken, up_bytes, panel_bytes(loader, op), part_bytes]);
        let (up, width) = (View { first: up, ..output }, op.output_width() as u32);
        let swiglu = apart.then(|| loader.kernel("linear_swiglu", "linear_swiglu")).transpose()?;
        let passes = products::passes(self, loader, op, up)?;
        let quantised = match Operands::of(op, buffer.rows) {
            Some(operands) => QuantisedLinear::new(loader, operands, &passes, tokens, up_bytes)?,
            None => None,
        };
        Ok(DeviceLinear {
            card,
            rows: buffer.rows,
            input,
            passes,
            quantised,
            few: loader.kernel("linear_few", "linear_few")?,
            one: card
                .capabilities
                .tma_decode
                .then(|| loader.kernel("linear_one", "linear_one"))
                .transpose()?,
            narrow: loader.kernel("linear_narrow", "linear_narrow")?,
            swiglu: swiglu.map(|kernel| (kernel, SwiGluParameters { output, up, width })),
            patches,
            panels,
            parts,
            arrivals: *self.arrivals.get_or_insert_with(|| loader.alloc(4 * PATCH_WARPS * blocks)),
        })
    }
}

/// The size of the op's input in bf16.
pub(super) fn panel_bytes(loader: &Loader, op: &Linear) -> usize {
    let buffer = loader.buffer(op.input);
    let tokens = loader.capacity.rows(buffer.rows);
    let height =
        tiling::patch_shapes(loader.card)[tiling::choose(loader.card, tokens)].tokens as usize;
    let cols = (buffer.width as usize).next_multiple_of(TILE_COLS);
    tokens.div_ceil(height).saturating_mul(2 * height * cols)
}

impl DeviceOp for DeviceLinear {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        self.multiply(step, false, None)
    }
}

impl DeviceLinear {
    /// The FP8 or FP4 kernels, if they take this step.
    pub(super) fn quantised(&self, step: &Step) -> Option<&QuantisedLinear> {
        self.quantised.as_ref().filter(|quantised| quantised.takes(step.rows(self.rows)))
    }

    /// The passes that this step takes in bf16.
    fn passes(&self, step: &Step) -> &[Pass] {
        self.quantised(step).map_or(&self.passes, |quantised| &quantised.rest)
    }

    /// Where the op will read its input in bf16, if this step has too many tokens for few.cu.
    pub(super) fn wanted_panels(&self, step: &Step) -> Option<Panels> {
        let tokens = step.rows(self.rows);
        let many = |pass: &Pass| tiling::few(&self.card, &pass.matrices, tokens).is_none();
        self.passes(step).iter().any(many).then(|| Panels {
            first: self.panels,
            tokens: self.patch(tokens).0.tokens,
            cols: self.input.cols.next_multiple_of(TILE_COLS as u32),
        })
    }

    /// If `narrowed`, the wanted panels are already there. A SwiGLU's results go to any `next`.
    pub(super) fn multiply(
        &self,
        step: &Step,
        narrowed: bool,
        next: Option<Panels>,
    ) -> Result<(), CudaError> {
        let (tokens, panels) = (step.rows(self.rows), self.wanted_panels(step));
        if let Some(quantised) = self.quantised(step) {
            quantised.multiply(step, &self.card, self.input, tokens, self.arrivals)?;
        }
        if let Some(panels) = panels.filter(|_| !narrowed) {
            self.narrow(step, panels, tokens)?;
        }
        for pass in self.passes(step) {
            match tiling::few(&self.card, &pass.matrices, tokens).filter(|_| panels.is_none()) {
                Some(tiling::Few { shares, shared_bytes, ring_bytes, is_small }) => {
                    let (products, grid) = pass.shared_out(&shares, tokens, next);
                    let parameters = FewParameters {
                        products,
                        input: self.input,
                        ring_bytes,
                        flight_bytes: FEW_FLIGHT_BYTES,
                    };
                    let kernel = self.one.filter(|_| is_small).unwrap_or(self.few);
                    step.launch(
                        kernel,
                        Launch::new(grid, 32 * FEW_WARPS).shared(shared_bytes),
                        &parameters,
                    )?;
                }
                None => self.by_patches(step, pass, next)?,
            }
        }
        self.swiglu.map_or(Ok(()), |(kernel, parameters)| {
            let grid = [tokens, parameters.width.div_ceil(THREADS), 1];
            step.launch(kernel, Launch::new(grid, THREADS), &parameters)
        })
    }

    fn patch(&self, tokens: u32) -> (&'static PatchShape, Kernel) {
        self.patches[tiling::choose(&self.card, tokens as usize)]
    }

    fn narrow(&self, step: &Step, panels: Panels, tokens: u32) -> Result<(), CudaError> {
        let runs = panels.cols.div_ceil(NARROW_COLS);
        let parameters = NarrowParameters { input: self.input, panels };
        step.launch(self.narrow, Launch::new([tokens, runs, 1], THREADS), &parameters)
    }

    fn by_patches(&self, step: &Step, pass: &Pass, next: Option<Panels>) -> Result<(), CudaError> {
        let tokens = step.rows(self.rows);
        let (shape, kernel) = self.patch(tokens);
        let shares = shape.shares(&self.card, &pass.matrices, tokens);
        let (products, grid) = pass.shared_out(&shares, tokens, next);
        let Self { panels, parts, arrivals, .. } = *self;
        let shared_bytes = self.card.shared_bytes;
        let parameters = PatchParameters {
            products,
            panels,
            parts,
            arrivals,
            shared_bytes,
            flight_bytes: PATCH_FLIGHT_BYTES,
        };
        step.launch(kernel, Launch::new(grid, shape.threads).shared(shared_bytes), &parameters)
    }
}
