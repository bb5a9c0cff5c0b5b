//! The grouped GEMM in INT8, for steps that give each expert many tokens on a card without wgmma.

use std::iter;

use ninfer_program::Experts;

use super::parameters::{ExpertParameters, Projection};
use crate::CudaError;
use crate::driver::{Kernel, KernelParameters, LaunchConfig, Ptr};
use crate::features::KernelFeature;
use crate::loader::Loader;
use crate::matmul::{MIN_INT8_SIZE, QUANTISE_THREADS, TILE_COLS, is_quantised};
use crate::step::CardStep;

/// `InputRecord` of byte_tile.cuh.
const RECORD_BYTES: usize = TILE_COLS + 16;
/// With fewer on average, rounding the tiles costs a GeForce card more than its products gain.
const MIN_TOKENS_EACH: usize = 56;

/// `ExpertRows` of quantise_int8.cu.
#[derive(Clone, Copy)]
#[repr(C)]
struct ExpertRows {
    rows: Ptr,
    records: Ptr,
    count: u32,
    stride: u32,
}

// SAFETY: it mirrors that struct, and the records' scratch memory is sized for the capacity.
unsafe impl KernelParameters for ExpertRows {}

fn min_tokens(op: &Experts) -> usize {
    (MIN_TOKENS_EACH * op.count()).div_ceil(op.top_k)
}

/// Whether a step of `tokens` is long enough, and the experts are large enough. The routed
/// ones and the shared one have the same launches, so all must be quantised.
pub(crate) fn may_use_int8(op: &Experts, tokens: usize) -> bool {
    let mlps = iter::once(&op.routed).chain(op.shared.as_ref().map(|shared| &shared.mlp));
    let mut matrices = mlps.flat_map(|mlp| [&mlp.gate, &mlp.up, &mlp.down]);
    let is_large = op.hidden() >= MIN_INT8_SIZE && op.routed.width() >= TILE_COLS;
    tokens >= min_tokens(op) && is_large && matrices.all(|matrix| is_quantised(matrix.format()))
}

pub(super) struct Int8Experts {
    quantise: Kernel<ExpertRows>,
    pub(super) grouped_gemm: Kernel<ExpertParameters>,
    min_tokens: u32,
    records: Ptr,
}

impl Int8Experts {
    /// The scratch memory for one projection's inputs: none if no step would use it.
    pub(super) fn scratch_bytes(loader: &Loader, op: &Experts) -> usize {
        let tokens = loader.capacity.tokens;
        if !loader.card.features.has(KernelFeature::Int8Experts) || !may_use_int8(op, tokens) {
            return 0;
        }
        let tiles = |cols: usize| cols.div_ceil(TILE_COLS);
        let shared_width = op.shared.as_ref().map_or(0, |shared| shared.mlp.width());
        let inner = op.top_k * tiles(op.routed.width()) + tiles(shared_width);
        tokens.saturating_mul(RECORD_BYTES * inner.max(tiles(op.hidden())))
    }

    pub(super) fn load(
        loader: &Loader,
        op: &Experts,
        records: Ptr,
    ) -> Result<Option<Self>, CudaError> {
        if Self::scratch_bytes(loader, op) == 0 {
            return Ok(None);
        }
        Ok(Some(Self {
            quantise: loader.kernel("linear_quantise_int8", "experts_quantise_int8")?,
            grouped_gemm: loader.kernel("experts-grouped-int8", "experts_grouped_int8")?,
            min_tokens: min_tokens(op) as u32,
            records,
        }))
    }

    pub(super) fn takes(&self, tokens: u32) -> bool {
        tokens >= self.min_tokens
    }

    /// Rounds the projection's inputs, and returns it as it reads them.
    pub(super) fn quantise(
        &self,
        step: &CardStep,
        mut projection: Projection,
        parameters: &ExpertParameters,
    ) -> Result<Projection, CudaError> {
        let mut records = self.records;
        let mut last: Option<ExpertRows> = None;
        let Projection { routed, shared } = &mut projection;
        for (weights, copies) in [(routed, parameters.top_k), (shared, 1)] {
            if !weights.is_present() {
                continue;
            }
            // All gates and up projections read the same rows.
            if let Some(last) = last.filter(|last| last.rows == weights.inputs) {
                weights.inputs = last.records;
                continue;
            }
            let is_inner = weights.inputs != parameters.normalised;
            let count = parameters.tokens * if is_inner { copies } else { 1 };
            let rows =
                ExpertRows { rows: weights.inputs, records, count, stride: weights.input_stride };
            let tiles = count * weights.weights.k_tiles;
            let grid = [tiles.div_ceil(QUANTISE_THREADS / 8), 1, 1];
            step.launch(&self.quantise, LaunchConfig::new(grid, QUANTISE_THREADS), &rows)?;
            weights.inputs = records;
            records = records.offset(tiles as usize * RECORD_BYTES);
            last = Some(rows);
        }
        Ok(projection)
    }
}
