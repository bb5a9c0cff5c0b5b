//! Launches a Linear's INT8, FP8 or FP4 kernels: one that quantises the input, and GEMMs.

use super::expansion::{Expansion, Slice};
use super::gemm_tiling::{GemmShape, QuantisedShapes, shape_holding};
use super::layout::{DeviceMatrix, TILE_COLS};
use super::matrix_set::MatrixSet;
use super::operands::Operands;
use super::parameters::{
    ExpandParameters, Fp4Parameters, GemmInput, GemmParameters, LinearInput,
    QuantiseBytesParameters, QuantiseParameters, ROW_THREADS,
};
use crate::CudaError;
use crate::card::Card;
use crate::driver::{Kernel, LaunchConfig, Ptr};
use crate::loader::Loader;
use crate::step::CardStep;

/// `quantise_threads` of quantise.cuh, of which eight take each tile.
pub(crate) const QUANTISE_THREADS: u32 = 128;
/// In a block of expand.cu, where each takes a tile.
const EXPAND_WARPS: u32 = 4;

/// The quantiser, and a GEMM for each shape of the table, as far as the capacity needs them.
enum QuantisedKernels {
    Bytes(Kernel<QuantiseBytesParameters>, Vec<Kernel<GemmParameters>>),
    Fp4 {
        quantise: Kernel<QuantiseParameters>,
        gemms: Vec<Kernel<Fp4Parameters>>,
        terms: u32,
        token_scales: Ptr,
    },
}

/// The inner rows of an MLP in bf16, where they stand in for an op's input or output.
#[derive(Clone, Copy)]
pub(super) enum InnerRows {
    None,
    Written(GemmInput),
    Read(GemmInput),
}

pub(super) struct QuantisedLinear {
    card: Card,
    operands: Operands,
    table: &'static QuantisedShapes,
    kernels: QuantisedKernels,
    expand: Option<Kernel<ExpandParameters>>,
    slices: Vec<Slice>,
    /// The op's other matrices, which take their input in bf16.
    pub(super) bf16_sets: Vec<MatrixSet>,
    /// Those of all the `slices`.
    matrices: Vec<DeviceMatrix>,
    packed_input: Ptr,
    partials: Ptr,
}

impl QuantisedLinear {
    /// Takes over what it can of `all_sets`, for steps of up to `tokens`. It leaves the first two
    /// parts of scratch memory alone.
    pub(super) fn load(
        loader: &mut Loader,
        operands: Operands,
        table: &'static QuantisedShapes,
        all_sets: &[MatrixSet],
        tokens: usize,
        reserved_bytes: [usize; 2],
    ) -> Result<Self, CudaError> {
        let card = *loader.card;
        let mut sets = Vec::new();
        let mut bf16_sets = Vec::new();
        for set in all_sets {
            sets.extend(set.only(|matrix| operands.takes(matrix)));
            bf16_sets.extend(set.only(|matrix| !operands.takes(matrix)));
        }
        let matrices: Vec<_> = sets.iter().flat_map(|set| &set.matrices).copied().collect();

        let largest = shape_holding(table.shapes, tokens);
        let tokens = table.shapes[largest].padded_tokens(tokens);
        let expansion = Expansion::on(&card);
        let k_tiles =
            if table.expands { expansion.k_tiles(&matrices[0]) } else { matrices[0].k_tiles };
        let token_bytes = k_tiles as usize * operands.input_bytes();
        let [_, _, packed_input, token_scales, partials, expanded] = loader.scratch_parts([
            reserved_bytes[0],
            reserved_bytes[1],
            tokens.saturating_mul(token_bytes),
            tokens.saturating_mul(4),
            table.shapes[largest].partial_bytes(&card),
            if table.expands { expansion.scratch_bytes(&sets) } else { 0 },
        ]);
        let (expand, slices) = if table.expands {
            let expand = loader.kernel("linear_expand", "linear_expand")?;
            (Some(expand), expansion.slices(&sets, expanded))
        } else {
            (None, sets.into_iter().map(|set| Slice { expansions: Vec::new(), set }).collect())
        };

        let names = table.shapes[..=largest].iter().map(|shape| shape.name);
        let kernels = if let Operands::Fp4 { terms } = operands {
            QuantisedKernels::Fp4 {
                quantise: loader.kernel("linear_quantise", "linear_quantise_fp4")?,
                gemms: names.map(|name| loader.kernel(name, name)).collect::<Result<_, _>>()?,
                terms,
                token_scales,
            }
        } else {
            let is_fp8 = operands == Operands::Fp8;
            let quantise = if is_fp8 { "linear_quantise_fp8" } else { "linear_quantise_int8" };
            let gemms = names.map(|name| loader.kernel(name, name)).collect::<Result<_, _>>()?;
            QuantisedKernels::Bytes(loader.kernel(quantise, quantise)?, gemms)
        };
        Ok(Self {
            card,
            operands,
            table,
            kernels,
            expand,
            slices,
            bf16_sets,
            matrices,
            packed_input,
            partials,
        })
    }

    pub(super) fn takes(&self, tokens: u32) -> bool {
        tokens >= self.table.min_tokens
    }

    /// Whether it is the whole op, and can write or read [`InnerRows`]. Only INT8 does: the others
    /// hold some inputs exactly that bf16 would round.
    pub(super) fn passes_inner_rows(&self) -> bool {
        self.operands == Operands::Int8 && self.bf16_sets.is_empty()
    }

    pub(super) fn shape(&self, tokens: u32) -> &'static GemmShape {
        &self.table.shapes[self.table.choose(&self.card, &self.matrices, tokens)]
    }

    pub(super) fn launch(
        &self,
        step: &CardStep,
        input: LinearInput,
        tokens: u32,
        arrivals: Ptr,
        inner: InnerRows,
    ) -> Result<(), CudaError> {
        let Self { card, packed_input, partials, .. } = *self;
        let index = self.table.choose(&card, &self.matrices, tokens);
        let shape = &self.table.shapes[index];
        let (in_bf16, next) = match inner {
            InnerRows::None => (GemmInput::default(), None),
            InnerRows::Written(rows) => (GemmInput::default(), Some(rows)),
            InnerRows::Read(rows) => (rows, None),
        };
        self.quantise(step, input, in_bf16, tokens, shape.tokens)?;
        for Slice { expansions, set } in &self.slices {
            for expansion in expansions {
                let expand = self.expand.as_ref().expect("it is loaded with any expansions");
                let tiles =
                    expansion.matrix.row_blocks * Expansion::on(&card).k_tiles(&expansion.matrix);
                let grid = [tiles.div_ceil(EXPAND_WARPS), 1, 1];
                step.launch(expand, LaunchConfig::new(grid, 32 * EXPAND_WARPS), expansion)?;
            }
            let shares = shape.shares(&card, &set.matrices, tokens);
            let (products, [clusters, ..]) = set.for_launch(&shares, tokens, next);
            let grid = [clusters * shape.cluster_blocks, 1, 1];
            let parameters = GemmParameters {
                products,
                packed_input,
                partials,
                arrivals,
                shared_bytes: card.shared_bytes,
                in_flight_bytes: card.shared_bytes,
            };
            let launch = LaunchConfig::new(grid, shape.threads).shared(card.shared_bytes);
            match self.kernels {
                QuantisedKernels::Bytes(_, ref gemms) => {
                    step.launch(&gemms[index], launch, &parameters)?;
                }
                QuantisedKernels::Fp4 { ref gemms, terms, token_scales, .. } => {
                    let parameters = Fp4Parameters { block_tile: parameters, token_scales, terms };
                    step.launch(&gemms[index], launch, &parameters)?;
                }
            }
        }
        Ok(())
    }

    /// Writes input tiles of `tokens` tokens each, for a step of `rows`.
    fn quantise(
        &self,
        step: &CardStep,
        input: LinearInput,
        in_bf16: GemmInput,
        rows: u32,
        tokens: u32,
    ) -> Result<(), CudaError> {
        let packed_input = self.packed_input;
        match self.kernels {
            QuantisedKernels::Bytes(ref quantise, _) => {
                let block_cols = QUANTISE_THREADS / 8 * TILE_COLS as u32;
                let has_norm = input.norm != Ptr::NULL;
                let grid = [rows, if has_norm { 1 } else { input.cols.div_ceil(block_cols) }, 1];
                let parameters = QuantiseBytesParameters { input, in_bf16, packed_input, tokens };
                step.launch(quantise, LaunchConfig::new(grid, QUANTISE_THREADS), &parameters)
            }
            QuantisedKernels::Fp4 { ref quantise, terms, token_scales, .. } => {
                let parameters =
                    QuantiseParameters { input, packed_input, token_scales, tokens, terms };
                step.launch(quantise, LaunchConfig::new([rows, 1, 1], ROW_THREADS), &parameters)
            }
        }
    }
}
