//! Launches `offload_fetch` of kernels/cuda/offload/fetch.cu, which says what the records' fields mean.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use ninfer_program::HostKernels;

use super::records::{RecordLayout, Target};
use super::shuffle::{Shuffle, Term, Unit, WordRule};
use crate::CudaError;
use crate::driver::{CudaStream, Kernel, KernelParameters, LaunchConfig, Ptr};
use crate::loader::Loader;
use crate::matmul::{DeviceMatrix, DeviceWeights, Packing};
use crate::step::CardStep;

const THREADS: usize = 512;
const MAX_PARTS: usize = 6;
const BATCH_UNITS: usize = 4;
const ALIGNMENT: usize = 256;

/// In a table of slots: the expert is not on the card.
pub(super) const ABSENT: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct FetchOrder {
    pub(super) record: Ptr,
    pub(super) slot: u32,
    pub(super) admitted: u32,
    pub(super) evicted: u32,
    pub(super) padding: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Part {
    to: Ptr,
    slot_bytes: u64,
    words: Ptr,
    terms: Ptr,
    from: [u32; 2],
    sources: u32,
    chunk_bytes: u32,
    panel_bytes: u32,
    chunks: u32,
    panels: u32,
    unit_words: u32,
    row_block_words: u32,
    row_blocks: u32,
    batches: u32,
    padding: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct FetchParameters {
    parts: [Part; MAX_PARTS],
    only: FetchOrder,
    orders: Ptr,
    count_on_card: Ptr,
    slots: Ptr,
    count: u32,
    batches: u32,
}

// SAFETY: it mirrors `Parameters` of fetch.cu. Orders name only slots that were allocated, and whole
// records.
unsafe impl KernelParameters for FetchParameters {}

/// Which records a launch fetches.
#[derive(Clone, Copy)]
pub(super) enum Orders {
    /// The one at this address, into the only slot.
    One(Ptr),
    /// Those of a list on the card. It also updates the table of `slots`.
    Listed { orders: Ptr, count: usize, slots: Ptr },
    /// The same, where a kernel has written the list and its length.
    Answered { orders: Ptr, count: Ptr, slots: Ptr },
}

/// The tables on the card, for each kind of unit.
#[derive(Default)]
pub(super) struct ShuffleTables(HashMap<Unit, [Ptr; 2]>);

impl ShuffleTables {
    fn of(
        &mut self,
        loader: &mut Loader,
        kernels: &dyn HostKernels,
        unit: Unit,
    ) -> Result<[Ptr; 2], CudaError> {
        if let Some(&tables) = self.0.get(&unit) {
            return Ok(tables);
        }
        let words = loader.alloc(unit.tile_words() * size_of::<WordRule>());
        let terms = loader.alloc(unit.terms() * size_of::<Term>());
        if !loader.is_dry() {
            let shuffle = Shuffle::find(kernels, unit);
            loader.write(words, bytemuck::cast_slice(&shuffle.words))?;
            loader.write(terms, bytemuck::cast_slice(&shuffle.terms))?;
        }
        self.0.insert(unit, [words, terms]);
        Ok([words, terms])
    }
}

/// Memory on the card that holds the tiles of `count` records. Each matrix has an array of its own.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub(super) start: Ptr,
    pub(super) count: usize,
}

impl Slots {
    pub(super) fn bytes(layout: &RecordLayout, count: usize) -> usize {
        layout.targets.iter().flat_map(|target| array_bytes(target, count)).sum()
    }
}

/// The sizes of a matrix's tiles and of its row scales.
fn array_bytes(target: &Target, slots: usize) -> [usize; 2] {
    [target.tile_bytes(), target.row_scale_bytes()]
        .map(|bytes| (slots * bytes).next_multiple_of(ALIGNMENT))
}

/// Fills slots from records of one layout.
pub(super) struct Fetch {
    kernel: Kernel<FetchParameters>,
    parts: Vec<Part>,
    shared_bytes: u32,
    multiprocessors: u32,
}

/// Where an op's kernels will find each of its matrices.
pub(super) type PlacedMatrices = Vec<(Packing, DeviceMatrix)>;

impl Fetch {
    pub(super) fn load(
        loader: &mut Loader,
        weights: &mut DeviceWeights,
        kernels: &dyn HostKernels,
        shuffles: &mut ShuffleTables,
        layout: &RecordLayout,
        slots: Slots,
    ) -> Result<(Self, PlacedMatrices), CudaError> {
        let mut fetch = Self {
            kernel: loader.kernel("offload", "offload_fetch")?,
            parts: Vec::new(),
            shared_bytes: 0,
            multiprocessors: loader.card.multiprocessors,
        };
        let mut placed = Vec::new();
        let mut tiles = slots.start;
        for target in &layout.targets {
            let [tile_bytes, row_scale_bytes] = array_bytes(target, slots.count);
            let row_scales = target.row_scales.map_or(Ptr::NULL, |_| tiles.offset(tile_bytes));
            let unit = Unit::new(kernels, target.layout.format(), target.sources.len());
            let tables = shuffles.of(loader, kernels, unit)?;
            fetch.parts.push(Part { to: tiles, ..shuffled_part(layout, target, unit, tables) });
            fetch.parts.extend(row_scale_part(target).map(|part| Part { to: row_scales, ..part }));
            fetch.shared_bytes = fetch.shared_bytes.max((4 * BATCH_UNITS * unit.places()) as u32);
            let matrix = DeviceMatrix {
                tiles,
                row_scales,
                codebook: weights.codebook(loader, unit.format)?,
                layout: target.layout.number(),
                tile_bytes: target.layout.tile_bytes() as u32,
                row_blocks: (slots.count * target.row_blocks) as u32,
                k_tiles: target.k_tiles as u32,
            };
            placed.push((target.packing.clone(), matrix));
            tiles = tiles.offset(tile_bytes + row_scale_bytes);
        }
        Ok((fetch, placed))
    }

    pub(super) fn launch(&self, step: &CardStep, orders: Orders) -> Result<(), CudaError> {
        self.launches(orders).try_for_each(|(launch, it)| step.launch(&self.kernel, launch, &it))
    }

    /// The same, outside any step.
    pub(super) fn launch_on(&self, stream: &CudaStream, orders: Orders) -> Result<(), CudaError> {
        let mut launches = self.launches(orders);
        launches.try_for_each(|(launch, it)| self.kernel.launch(stream, launch, false, &it))
    }

    fn launches(&self, orders: Orders) -> impl Iterator<Item = (LaunchConfig, FetchParameters)> {
        let none = FetchParameters::default();
        let parameters = match orders {
            Orders::One(record) => {
                FetchParameters { only: FetchOrder { record, ..none.only }, count: 1, ..none }
            }
            Orders::Listed { orders, count, slots } => {
                FetchParameters { orders, count: count as u32, slots, ..none }
            }
            Orders::Answered { orders, count, slots } => {
                FetchParameters { orders, count_on_card: count, slots, ..none }
            }
        };
        // In a graph there is often nothing to fetch, and fewer blocks are through with that sooner.
        let per_multiprocessor = if matches!(orders, Orders::Answered { .. }) { 1 } else { 2 };
        let grid = [per_multiprocessor * self.multiprocessors, 1, 1];
        let launch = LaunchConfig::new(grid, THREADS as u32).shared(self.shared_bytes);
        self.parts.chunks(MAX_PARTS).map(move |parts| {
            let mut parameters = parameters;
            parameters.batches = parts.iter().map(|part| part.batches).sum();
            parameters.parts[..parts.len()].copy_from_slice(parts);
            (launch, parameters)
        })
    }
}

fn shuffled_part(
    layout: &RecordLayout,
    target: &Target,
    unit: Unit,
    [words, terms]: [Ptr; 2],
) -> Part {
    let sources = &layout.sources[target.sources.clone()];
    let (first, last) = (&sources[0], &sources[sources.len() - 1]);
    let chunks = first.shape.bytes.div_ceil(unit.chunk_bytes);
    Part {
        slot_bytes: target.tile_bytes() as u64,
        words,
        terms,
        from: [first.start as u32, last.start as u32],
        sources: unit.sources as u32,
        chunk_bytes: unit.chunk_bytes as u32,
        panel_bytes: first.shape.bytes as u32,
        chunks: chunks as u32,
        panels: first.panels() as u32,
        unit_words: unit.row_block_words() as u32,
        row_block_words: (target.k_tiles * target.layout.tile_bytes() / 4) as u32,
        row_blocks: target.row_blocks as u32,
        batches: (first.panels() * chunks).div_ceil(BATCH_UNITS) as u32,
        ..Part::default()
    }
}

fn row_scale_part(target: &Target) -> Option<Part> {
    Some(Part {
        slot_bytes: target.row_scale_bytes() as u64,
        from: [target.row_scales? as u32, 0],
        batches: target.row_scale_bytes().div_ceil(16 * THREADS) as u32,
        ..Part::default()
    })
}
