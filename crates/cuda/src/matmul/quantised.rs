//! Launches a Linear's FP8 or FP4 kernels: one that quantises the input, and one that multiplies.

use super::layout::Packed;
use super::linear::{Input, PatchParameters, THREADS};
use super::operands::Operands;
use super::products::Pass;
use super::tiling::{PatchShape, QuantisedShapes};
use crate::CudaError;
use crate::driver::{Kernel, Ptr};
use crate::launch::{Card, Launch};
use crate::loader::Loader;
use crate::step::Step;

/// What these kernels are written for, on any card.
const SHARED_BYTES: u32 = 99 << 10;

#[derive(Clone, Copy)]
#[repr(C)]
struct QuantiseParameters {
    input: Input,
    panels: Ptr,
    token_scales: Ptr,
    tokens: u32,
    terms: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Fp4Parameters {
    patch: PatchParameters,
    token_scales: Ptr,
    terms: u32,
}

pub(super) struct QuantisedLinear {
    operands: Operands,
    table: &'static QuantisedShapes,
    quantise: Kernel,
    /// One for each shape of the table.
    patches: Vec<Kernel>,
    passes: Vec<Pass>,
    /// The op's other matrices, which take their input in bf16.
    pub(super) rest: Vec<Pass>,
    matrices: Vec<Packed>,
    panels: Ptr,
    token_scales: Ptr,
    parts: Ptr,
}

impl QuantisedLinear {
    /// Takes over what it can of `passes`, unless steps of `tokens` are too short to gain. The
    /// first `taken` bytes of scratch memory are left alone.
    pub(super) fn new(
        loader: &mut Loader,
        operands: Operands,
        passes: &[Pass],
        tokens: usize,
        taken: usize,
    ) -> Result<Option<Self>, CudaError> {
        let table = QuantisedShapes::of(operands);
        if !loader.card.families.has(operands.family()) || tokens < table.least_tokens as usize {
            return Ok(None);
        }
        let part = |taken: bool| -> Vec<Pass> {
            let own = |pass: &Pass| pass.only(|matrix| operands.takes(matrix) == taken);
            passes.iter().filter_map(own).collect()
        };
        let (passes, rest) = (part(true), part(false));
        let matrices: Vec<Packed> = passes.iter().flat_map(|pass| pass.matrices.clone()).collect();

        let widest = table.holding(tokens);
        let height = table.shapes[widest].tokens as usize;
        let tokens = tokens.div_ceil(height).saturating_mul(height);
        let token_bytes = matrices[0].strip_tiles as usize * operands.input_bytes();
        let [_, panels, token_scales, parts] = loader.scratch_parts([
            taken,
            tokens.saturating_mul(token_bytes),
            tokens.saturating_mul(4),
            table.shapes[widest].part_bytes(loader.card),
        ]);
        let kernel = |shape: &PatchShape| loader.kernel(shape.name, shape.name);
        Ok(Some(Self {
            operands,
            table,
            quantise: loader.kernel("linear_quantise", table.quantise)?,
            patches: table.shapes[..=widest].iter().map(kernel).collect::<Result<_, _>>()?,
            passes,
            rest,
            matrices,
            panels,
            token_scales,
            parts,
        }))
    }

    pub(super) fn takes(&self, tokens: u32) -> bool {
        tokens >= self.table.least_tokens
    }

    pub(super) fn multiply(
        &self,
        step: &Step,
        card: &Card,
        input: Input,
        tokens: u32,
        arrivals: Ptr,
    ) -> Result<(), CudaError> {
        let Self { panels, token_scales, parts, .. } = *self;
        let index = self.table.choose(card, &self.matrices, tokens);
        let (shape, kernel) = (&self.table.shapes[index], self.patches[index]);
        let terms = if let Operands::Fp4 { terms } = self.operands { terms } else { 1 };
        let parameters =
            QuantiseParameters { input, panels, token_scales, tokens: shape.tokens, terms };
        step.launch(self.quantise, Launch::new([tokens, 1, 1], THREADS), &parameters)?;
        for pass in &self.passes {
            let shares = shape.shares(card, &pass.matrices, tokens);
            let (products, grid) = pass.shared_out(&shares, tokens, None);
            let patch = PatchParameters {
                products,
                panels,
                parts,
                arrivals,
                shared_bytes: SHARED_BYTES,
                flight_bytes: SHARED_BYTES,
            };
            let launch = Launch::new(grid, shape.threads).shared(SHARED_BYTES);
            match self.operands {
                Operands::Fp8 => step.launch(kernel, launch, &patch)?,
                Operands::Fp4 { .. } => {
                    step.launch(kernel, launch, &Fp4Parameters { patch, token_scales, terms })?;
                }
            }
        }
        Ok(())
    }
}
