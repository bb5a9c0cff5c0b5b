//! Launches a Linear's FP8 or FP4 kernels: one that quantises the input, and a GEMM.

use super::gemm_tiling::{GemmShape, QuantisedShapes, shape_holding};
use super::layout::DeviceMatrix;
use super::matrix_set::MatrixSet;
use super::operands::Operands;
use super::parameters::{
    Fp4Parameters, GemmParameters, LinearInput, QuantiseParameters, ROW_THREADS,
};
use crate::CudaError;
use crate::card::Card;
use crate::driver::{Kernel, LaunchConfig, Ptr};
use crate::loader::Loader;
use crate::step::CardStep;

/// What these kernels are written for, on any card.
const SHARED_BYTES: u32 = 99 << 10;

enum QuantisedGemm {
    Fp8(Kernel<GemmParameters>),
    Fp4(Kernel<Fp4Parameters>),
}

pub(super) struct QuantisedLinear {
    table: &'static QuantisedShapes,
    /// The FP4 terms of each input, or 1 for FP8.
    terms: u32,
    quantise: Kernel<QuantiseParameters>,
    /// One for each shape of the table, as far as the capacity needs them.
    gemms: Vec<QuantisedGemm>,
    sets: Vec<MatrixSet>,
    /// The op's other matrices, which take their input in bf16.
    pub(super) bf16_sets: Vec<MatrixSet>,
    /// Those of all the `sets`.
    matrices: Vec<DeviceMatrix>,
    packed_input: Ptr,
    token_scales: Ptr,
    partials: Ptr,
}

impl QuantisedLinear {
    /// Takes over what it can of `all_sets`, unless steps of `tokens` are too short to gain. It
    /// leaves the first two parts of scratch memory alone.
    pub(super) fn load(
        loader: &mut Loader,
        operands: Operands,
        all_sets: &[MatrixSet],
        tokens: usize,
        reserved_bytes: [usize; 2],
    ) -> Result<Option<Self>, CudaError> {
        let table = QuantisedShapes::of(operands);
        if !loader.card.features.has(operands.feature()) || tokens < table.min_tokens as usize {
            return Ok(None);
        }
        let mut sets = Vec::new();
        let mut bf16_sets = Vec::new();
        for set in all_sets {
            sets.extend(set.only(|matrix| operands.takes(matrix)));
            bf16_sets.extend(set.only(|matrix| !operands.takes(matrix)));
        }
        let matrices: Vec<_> = sets.iter().flat_map(|set| &set.matrices).copied().collect();

        let largest = shape_holding(table.shapes, tokens);
        let tokens = table.shapes[largest].padded_tokens(tokens);
        let token_bytes = matrices[0].k_tiles as usize * operands.input_bytes();
        let [_, _, packed_input, token_scales, partials] = loader.scratch_parts([
            reserved_bytes[0],
            reserved_bytes[1],
            tokens.saturating_mul(token_bytes),
            tokens.saturating_mul(4),
            table.shapes[largest].partial_bytes(loader.card),
        ]);
        let mut gemms = Vec::new();
        for GemmShape { name, .. } in &table.shapes[..=largest] {
            gemms.push(match operands {
                Operands::Fp8 => QuantisedGemm::Fp8(loader.kernel(name, name)?),
                Operands::Fp4 { .. } => QuantisedGemm::Fp4(loader.kernel(name, name)?),
            });
        }
        Ok(Some(Self {
            table,
            terms: if let Operands::Fp4 { terms } = operands { terms } else { 1 },
            quantise: loader.kernel("linear_quantise", table.quantise)?,
            gemms,
            sets,
            bf16_sets,
            matrices,
            packed_input,
            token_scales,
            partials,
        }))
    }

    pub(super) fn takes(&self, tokens: u32) -> bool {
        tokens >= self.table.min_tokens
    }

    pub(super) fn launch(
        &self,
        step: &CardStep,
        card: &Card,
        input: LinearInput,
        tokens: u32,
        arrivals: Ptr,
    ) -> Result<(), CudaError> {
        let Self { packed_input, token_scales, partials, terms, .. } = *self;
        let index = self.table.choose(card, &self.matrices, tokens);
        let shape = &self.table.shapes[index];
        let parameters =
            QuantiseParameters { input, packed_input, token_scales, tokens: shape.tokens, terms };
        step.launch(&self.quantise, LaunchConfig::new([tokens, 1, 1], ROW_THREADS), &parameters)?;
        for set in &self.sets {
            let shares = shape.shares(card, &set.matrices, tokens);
            let (products, grid) = set.for_launch(&shares, tokens, None);
            let parameters = GemmParameters {
                products,
                packed_input,
                partials,
                arrivals,
                shared_bytes: SHARED_BYTES,
                in_flight_bytes: SHARED_BYTES,
            };
            let launch = LaunchConfig::new(grid, shape.threads).shared(SHARED_BYTES);
            match &self.gemms[index] {
                QuantisedGemm::Fp8(kernel) => step.launch(kernel, launch, &parameters)?,
                QuantisedGemm::Fp4(kernel) => {
                    let parameters = Fp4Parameters { block_tile: parameters, token_scales, terms };
                    step.launch(kernel, launch, &parameters)?;
                }
            }
        }
        Ok(())
    }
}
