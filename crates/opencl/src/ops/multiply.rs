//! Matrix products, and the choice of a tile for them.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Epilogue, Rows};
use ninfer_weights::Matrix;

use super::rows;
use crate::executor::Value;
use crate::packing::{CHUNK, Packing, STRIP, Shard};
use crate::plan::{Entry, Mem, Plan, Table};
use crate::sources::MULTIPLY;
use crate::step::Step;
use crate::tuning::Tuning;

/// The size of `NarrowChunk` in weights.h.
const NARROW_CHUNK_BYTES: usize = 80;

/// How many input rows share each weight that is decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tile {
    One,
    Few,
    Many,
}

impl Tile {
    const ALL: [Self; 3] = [Self::One, Self::Few, Self::Many];

    /// The tile for weights that this many rows need.
    fn for_rows(rows: usize, tuning: &Tuning) -> Self {
        match rows {
            ..=1 => Self::One,
            2..=12 if tuning.gpu => Self::Few,
            _ => Self::Many,
        }
    }

    pub(super) fn rows(self, tuning: &Tuning) -> usize {
        match self {
            Self::One => 1,
            Self::Few => 4,
            Self::Many if tuning.gpu => 16,
            Self::Many => 8,
        }
    }

    /// A group's pairs of weight rows, and the slices that it cuts their columns into. With few
    /// inputs, only many slices keep enough reads in flight.
    fn lanes_and_slices(self, chunks: u32, tuning: &Tuning) -> (usize, usize) {
        let (lanes, slices) = match self {
            _ if !tuning.gpu => (16, 1),
            Self::One if chunks >= 64 => (8, 32),
            Self::One => (8, 8),
            Self::Few => (16, 8),
            Self::Many => (64, 1),
        };
        (lanes, slices.min(tuning.group / lanes))
    }
}

/// Each token's choice of experts. A pair is one choice of one token.
#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub(super) experts: usize,
    pub(super) chosen: usize,
    /// The routes for tiles of one row, and for larger ones.
    pub(super) pairs: Mem,
    pub(super) sorted: Mem,
}

impl Routing {
    /// The tile for a step, and the most tiles that its pairs can need.
    pub(super) fn tiles(&self, tokens: usize, tuning: &Tuning) -> (Tile, usize) {
        let pairs = tokens * self.chosen;
        let tile = Tile::for_rows(pairs / self.experts, tuning);
        (tile, pairs.min(pairs / tile.rows(tuning) + self.experts))
    }
}

/// Which rows meet which weights.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Dense(Rows),
    /// An output row for each pair, from its expert. The input has a row for each token or pair.
    Routed(Routing, Per),
}

#[derive(Clone, Copy)]
pub(super) enum Per {
    Token,
    Pair,
}

/// A step's share of the work.
struct Launch {
    tile: Tile,
    tiles: usize,
    input_rows: usize,
    routes: Option<Mem>,
}

impl Work {
    fn launch(&self, rows: impl Fn(Rows) -> usize, tuning: &Tuning) -> Launch {
        match *self {
            Self::Dense(kind) => {
                let (input_rows, tile) = (rows(kind), Tile::for_rows(rows(kind), tuning));
                let tiles = input_rows.div_ceil(tile.rows(tuning));
                Launch { tile, tiles, input_rows, routes: None }
            }
            Self::Routed(routing, _) => {
                let (tile, tiles) = routing.tiles(rows(Rows::Tokens), tuning);
                let input_rows = rows(Rows::Tokens) * routing.chosen / self.fan_out();
                let routes = if tile == Tile::One { routing.pairs } else { routing.sorted };
                Launch { tile, tiles, input_rows, routes: Some(routes) }
            }
        }
    }

    fn at(&self, step: &Step, tuning: &Tuning) -> Launch {
        self.launch(|rows| step.rows(rows), tuning)
    }

    fn experts(&self) -> usize {
        if let Self::Routed(routing, _) = self { routing.experts } else { 1 }
    }

    fn fan_out(&self) -> usize {
        if let Self::Routed(routing, Per::Token) = self { routing.chosen } else { 1 }
    }
}

/// `FINISH_` of multiply.cl.
#[derive(Clone, Copy)]
enum Ending {
    Store,
    Add,
    SwiGlu,
    Gate,
    Gelu,
    GeluTanh,
}

/// `Product` of multiply.cl.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Product {
    outputs: u32,
    bands: u32,
    finish: u32,
    fan_out: u32,
    output: [u32; 2],
}

/// The matrices that one launch multiplies by.
struct Part<'a> {
    packing: Packing,
    ending: Ending,
    first_output: usize,
    bias: Option<&'a [f32]>,
}

/// What a `Linear` does after its norm.
pub(super) struct Products<'a> {
    pub(super) input: Table,
    pub(super) matrices: &'a [Matrix],
    pub(super) bias: Option<&'a [f32]>,
    pub(super) finish: Epilogue,
    pub(super) output: Table,
}

impl<'a> Products<'a> {
    pub(super) fn new(
        input: Table,
        matrices: &'a [Matrix],
        finish: Epilogue,
        output: Table,
    ) -> Self {
        Self { input, matrices, bias: None, finish, output }
    }

    pub(super) fn plan(&self, plan: &mut Plan, work: Work) {
        let parts = self.parts(work.experts());
        let largest = work.launch(|rows| plan.capacity.rows(rows), &plan.tuning).tile;
        // Only large tiles are bound by arithmetic, and unquantised weights may not fit a half.
        let narrows = |part: &Part<'_>| part.packing.is_quantised();
        let narrow = (plan.tuning.half && largest == Tile::Many && parts.iter().any(narrows))
            .then(|| self.narrow_input(plan, work));
        for part in parts {
            let narrow = narrow.filter(|_| narrows(&part));
            self.plan_part(plan, work, part, largest, narrow);
        }
    }

    /// Neighbours of one format are multiplied together.
    fn parts(&self, experts: usize) -> Vec<Part<'a>> {
        let (mut parts, mut done) = (Vec::new(), 0);
        for matrices in self.matrices.chunk_by(|a, b| a.format() == b.format()) {
            let (ending, first_output) = match self.finish {
                Epilogue::Store => (Ending::Store, done),
                Epilogue::Gelu => (Ending::Gelu, done),
                Epilogue::GeluTanh => (Ending::GeluTanh, done),
                Epilogue::Add => (Ending::Add, done),
                Epilogue::SwiGlu if matrices.len() == 2 => (Ending::SwiGlu, 0),
                Epilogue::SwiGlu => (if done == 0 { Ending::Store } else { Ending::Gate }, 0),
            };
            let packing = match ending {
                Ending::SwiGlu => Packing::gated(matrices, experts),
                _ => Packing::stacked(matrices, experts),
            };
            let rows: usize = matrices.iter().map(Matrix::rows).sum();
            let bias = self.bias.map(|bias| &bias[done..done + rows]);
            parts.push(Part { packing, ending, first_output, bias });
            done += rows;
        }
        parts
    }

    /// The input in half precision, which is made only for steps that take the largest tile.
    fn narrow_input(&self, plan: &mut Plan, work: Work) -> Mem {
        let (input, tuning, kernel) = (self.input, plan.tuning, rows::kernel(plan, "narrow"));
        let row_chunks = input.stride() / CHUNK;
        let output = plan.scratch("narrow", &[], &[input.rows, row_chunks, NARROW_CHUNK_BYTES]);
        plan.then(move |run| {
            let Launch { tile, input_rows, .. } = work.at(&run.step, &tuning);
            let chunks = if tile == Tile::Many { input_rows * row_chunks } else { 0 };
            run.launch(kernel, [kernel.groups(chunks), 1, 1], &[&input.mem, &chunks, &output])
        });
        output
    }

    fn plan_part(
        &self,
        plan: &mut Plan,
        work: Work,
        part: Part<'_>,
        largest: Tile,
        narrow: Option<Mem>,
    ) {
        let (tuning, output, packing) = (plan.tuning, self.output.mem, Arc::new(part.packing));
        let bias = part.bias.map(|bias| plan.floats(bias));
        let product = Product {
            outputs: packing.outputs() as u32,
            bands: packing.expert_bands() as u32,
            finish: part.ending as u32,
            fan_out: work.fan_out() as u32,
            output: self.output.columns(part.first_output),
        };
        for (weights, shard) in plan.weights(&packing) {
            let kernels = Tile::ALL.map(|tile| {
                let narrow = narrow.filter(|_| tile == Tile::Many);
                let used = tile <= largest && (tuning.gpu || tile != Tile::Few);
                used.then(|| {
                    (kernel(plan, tile, &shard, narrow.is_some()), narrow.unwrap_or(self.input.mem))
                })
            });
            // Only the device knows which shard has a tile's expert, so each shard sees every tile.
            let (first_band, bands) = match work {
                Work::Dense(_) => (shard.first_band as usize, shard.bands as usize),
                Work::Routed(..) => (0, packing.expert_bands()),
            };
            plan.then(move |run| {
                let Launch { tile, tiles, input_rows, routes } = work.at(&run.step, &tuning);
                let (kernel, input) = kernels[tile as usize].expect("the step is within capacity");
                let (lanes, _) = tile.lanes_and_slices(shard.chunks, &tuning);
                let (shard, product) = (Value(shard), Value(product));
                run.launch(
                    kernel,
                    [tiles, bands.div_ceil(lanes / STRIP), 1],
                    &[
                        &weights,
                        &shard,
                        &product,
                        &first_band,
                        &input,
                        &input_rows,
                        &routes,
                        &bias,
                        &output,
                    ],
                )
            });
        }
    }
}

fn kernel(plan: &mut Plan, tile: Tile, shard: &Shard, narrow: bool) -> Entry {
    let tuning = plan.tuning;
    let (lanes, slices) = tile.lanes_and_slices(shard.chunks, &tuning);
    let variant = (plan.variant(&MULTIPLY, lanes * slices))
        .define("TOKENS", tile.rows(&tuning))
        .define("LANES", lanes)
        .define_if(tuning.gpu, "FORMAT", shard.format.initialisers())
        .define_if(!tuning.gpu, "VECTOR_SUMS", 1)
        .define_if(narrow, "HALF", 1);
    plan.kernel(&variant, "multiply")
}
