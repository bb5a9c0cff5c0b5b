//! GEMM and GEMV, dense or grouped by expert.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Epilogue, Glu, Rows};
use ninfer_weights::Matrix;

use super::prepare::PreparedRows;
use crate::launch::{ByValue, KernelId, MemoryId};
use crate::packing::{BLOCK_ROWS, CHUNK, Shard, WeightPacking};
use crate::plan::{ColumnOffsets, DevicePlan, DeviceRows};
use crate::step::StepTable;
use crate::{GemmShape, InputForm, Kernel, Tile};

/// The place in `tiles` of the one for weights that this many rows need.
fn tile_for(tiles: &[Tile], rows: usize) -> usize {
    tiles.partition_point(|tile| tile.up_to < rows)
}

/// Each token's choice of experts. A pair is one token with one of its experts.
#[derive(Clone, Copy)]
pub(super) struct PairRoutes {
    pub(super) experts: usize,
    pub(super) top_k: usize,
    /// Those that all of the experts' matrices can take.
    pub(super) tiles: &'static [Tile],
    /// The routes for tiles of one row: the pairs as they were chosen.
    pub(super) pairs: MemoryId,
    /// The routes for larger tiles: the pairs sorted by expert.
    pub(super) sorted: MemoryId,
}

impl PairRoutes {
    /// The rows of a step's tile, and the most tiles that its pairs can need.
    pub(super) fn tiling(&self, tokens: usize) -> (usize, usize) {
        let pairs = tokens * self.top_k;
        let rows = self.tiles[tile_for(self.tiles, pairs / self.experts)].rows;
        (rows, pairs.min(pairs / rows + self.experts))
    }
}

/// Which rows meet which weights.
#[derive(Clone, Copy)]
pub(super) enum GemmRows {
    Dense(Rows),
    /// An output row for each pair, from its expert's weights.
    Grouped(PairRoutes, InputRowPer),
}

#[derive(Clone, Copy)]
pub(super) enum InputRowPer {
    Token,
    Pair,
}

impl GemmRows {
    /// `count` gives the number of rows of each kind.
    fn outputs(&self, count: impl Fn(Rows) -> usize) -> usize {
        match self {
            Self::Dense(kind) => count(*kind),
            Self::Grouped(routes, _) => count(Rows::Tokens) * routes.top_k,
        }
    }

    fn experts(&self) -> usize {
        if let Self::Grouped(routes, _) = self { routes.experts } else { 1 }
    }

    /// Consecutive output rows that have the same input row.
    fn fan_out(&self) -> usize {
        if let Self::Grouped(routes, InputRowPer::Token) = self { routes.top_k } else { 1 }
    }
}

/// The kernel for each tile that a step can take with one matrix.
#[derive(Clone)]
pub(super) struct Tiling {
    rows: GemmRows,
    tiles: &'static [Tile],
    kernels: Vec<(KernelId, GemmShape)>,
}

impl Tiling {
    fn new(plan: &mut DevicePlan<'_>, rows: GemmRows, packing: &WeightPacking) -> Self {
        let format = packing.format();
        let tiles = match rows {
            GemmRows::Dense(_) => plan.device.tiles(&[format]),
            GemmRows::Grouped(routes, _) => routes.tiles,
        };
        let most_rows = rows.outputs(|kind| plan.capacity.rows(kind)) / rows.experts();
        let kernel = |&tile| {
            let shape = plan.device.gemm_shape(tile, format, packing.chunks());
            (plan.kernel(Kernel::Gemm(format, shape)), shape)
        };
        let kernels = tiles[..=tile_for(tiles, most_rows)].iter().map(kernel).collect();
        Self { rows, tiles, kernels }
    }

    fn kernel(&self, step: &StepTable<'_>) -> (KernelId, GemmShape) {
        let rows = self.rows.outputs(|kind| step.rows(kind)) / self.rows.experts();
        self.kernels[tile_for(self.tiles, rows)]
    }

    pub(super) fn shape(&self, step: &StepTable<'_>) -> GemmShape {
        self.kernel(step).1
    }

    pub(super) fn may_read(&self, form: InputForm) -> bool {
        self.kernels.iter().any(|(_, shape)| shape.input == form)
    }

    pub(super) fn input_rows(&self, step: &StepTable<'_>) -> usize {
        self.rows.outputs(|kind| step.rows(kind)) / self.rows.fan_out()
    }

    /// The number of a step's tiles, and their routes if they have any.
    fn routes(&self, step: &StepTable<'_>) -> (usize, Option<MemoryId>) {
        match self.rows {
            GemmRows::Dense(kind) => (step.rows(kind).div_ceil(self.shape(step).tile_rows), None),
            GemmRows::Grouped(routes, _) => {
                let (rows, tiles) = routes.tiling(step.tokens);
                (tiles, Some(if rows == 1 { routes.pairs } else { routes.sorted }))
            }
        }
    }
}

/// What becomes of the products.
#[derive(Clone, Copy)]
pub(super) enum GemmEpilogue {
    Store,
    Add,
    Gelu,
    GeluTanh,
    /// Each row block has both a gate and an up projection.
    Gated(Glu),
    /// The second launch where those two differ in format: the output holds the gate's products.
    Up(Glu),
}

impl From<Epilogue> for GemmEpilogue {
    fn from(epilogue: Epilogue) -> Self {
        match epilogue {
            Epilogue::Store => Self::Store,
            Epilogue::Add => Self::Add,
            Epilogue::Gelu => Self::Gelu,
            Epilogue::GeluTanh => Self::GeluTanh,
            Epilogue::SwiGlu => Self::Gated(Glu::SwiGlu),
            Epilogue::GeGlu => Self::Gated(Glu::GeGlu),
        }
    }
}

/// The kernels' `Epilogue`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EpilogueArgument {
    kind: u32,
    glu: u32,
    alpha: f32,
    limit: f32,
}

impl From<GemmEpilogue> for EpilogueArgument {
    fn from(epilogue: GemmEpilogue) -> Self {
        let (kind, glu) = match epilogue {
            GemmEpilogue::Store => (0, None),
            GemmEpilogue::Add => (1, None),
            GemmEpilogue::Gelu => (2, None),
            GemmEpilogue::GeluTanh => (3, None),
            GemmEpilogue::Gated(glu) => (4, Some(glu)),
            GemmEpilogue::Up(glu) => (5, Some(glu)),
        };
        let (glu, alpha, limit) = match glu {
            None | Some(Glu::SwiGlu) => (0, 0.0, 0.0),
            Some(Glu::GeGlu) => (1, 0.0, 0.0),
            Some(Glu::ClampedSwiGlu { alpha, limit }) => (2, alpha, limit),
        };
        Self { kind, glu, alpha, limit }
    }
}

/// The kernels' `GemmArgument`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GemmArgument {
    outputs: u32,
    row_blocks: u32,
    fan_out: u32,
    up_bias: u32,
    epilogue: EpilogueArgument,
    output: ColumnOffsets,
}

/// What a `Linear` does after its norm.
pub(super) struct GemmOp<'a> {
    pub(super) matrices: &'a [Matrix],
    /// A value for each row of each matrix in turn.
    pub(super) bias: Option<&'a [f32]>,
    pub(super) epilogue: GemmEpilogue,
    pub(super) output: DeviceRows,
}

/// A planned [`GemmOp`], which is still to be given its input.
pub(super) struct Gemm(Vec<ShardGemm>);

/// The part of it that has one allocation's weights.
struct ShardGemm {
    tiling: Tiling,
    weights: MemoryId,
    shard: Shard,
    argument: GemmArgument,
    /// Those of the matrix, or of each expert, that the launch covers.
    row_blocks: Range<usize>,
    bias: Option<MemoryId>,
    output: MemoryId,
}

impl GemmOp<'_> {
    /// Neighbouring matrices of one format are packed together, and share a launch.
    pub(super) fn plan(&self, plan: &mut DevicePlan<'_>, rows: GemmRows) -> Gemm {
        let mut shards = Vec::new();
        let mut done = 0;
        for matrices in self.matrices.chunk_by(|a, b| a.format() == b.format()) {
            let (epilogue, first_output) = match self.epilogue {
                GemmEpilogue::Gated(_) if matrices.len() == 2 => (self.epilogue, 0),
                GemmEpilogue::Gated(_) if done == 0 => (GemmEpilogue::Store, 0),
                GemmEpilogue::Gated(glu) => (GemmEpilogue::Up(glu), 0),
                plain => (plain, done),
            };
            let packing = Arc::new(match epilogue {
                GemmEpilogue::Gated(_) => WeightPacking::gated(matrices, rows.experts()),
                _ => WeightPacking::stacked(matrices, rows.experts()),
            });
            let products: usize = matrices.iter().map(Matrix::rows).sum();
            let bias = self.bias.map(|bias| plan.floats(&bias[done..done + products]));
            done += products;

            let argument = GemmArgument {
                outputs: packing.outputs() as u32,
                row_blocks: packing.expert_row_blocks() as u32,
                fan_out: rows.fan_out() as u32,
                up_bias: matrices[0].rows() as u32,
                epilogue: epilogue.into(),
                output: self.output.columns(first_output),
            };
            let tiling = Tiling::new(plan, rows, &packing);
            shards.extend(plan.weights(&packing).into_iter().map(|(weights, shard)| ShardGemm {
                tiling: tiling.clone(),
                weights,
                shard,
                argument,
                // Only the device knows which shard has a tile's expert, so each sees every tile.
                row_blocks: match rows {
                    GemmRows::Dense(_) => shard.row_blocks(),
                    GemmRows::Grouped(..) => 0..packing.expert_row_blocks(),
                },
                bias,
                output: self.output.memory,
            }));
        }
        Gemm(shards)
    }
}

impl Gemm {
    pub(super) fn tilings(&self) -> impl Iterator<Item = Tiling> {
        self.0.iter().map(|shard| shard.tiling.clone())
    }

    pub(super) fn enqueue(self, plan: &mut DevicePlan<'_>, input: PreparedRows) {
        for gemm in self.0 {
            plan.each_step(move |launcher, step| {
                let (kernel, shape) = gemm.tiling.kernel(step);
                let (tiles, routes) = gemm.tiling.routes(step);
                let group_weights = shape.row_blocks * BLOCK_ROWS * gemm.shard.chunks() * CHUNK;
                let work = (tiles * shape.tile_rows) as u64 * group_weights as u64;
                let groups = gemm.row_blocks.len().div_ceil(shape.row_blocks);
                launcher.in_short_runs(groups, work, |launcher, first, groups| {
                    launcher.launch(
                        kernel,
                        [tiles, groups, 1],
                        &[
                            &gemm.weights,
                            &ByValue(gemm.shard),
                            &ByValue(gemm.argument),
                            &(gemm.row_blocks.start + first * shape.row_blocks),
                            &input.memory(shape.input),
                            &gemm.tiling.input_rows(step),
                            &routes,
                            &gemm.bias,
                            &gemm.output,
                        ],
                    )
                })
            });
        }
    }
}
