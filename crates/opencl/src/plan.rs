//! What loading a program will allocate and compile, and what each step will launch.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ninfer_program::{Buffer, Capacity, Program};
use ninfer_weights::MatrixId;

use crate::error::Result;
use crate::executor::Run;
use crate::packing::{CHUNK, Packing, Shard};
use crate::sources::{Unit, Variant};
use crate::step;
use crate::tuning::Tuning;

/// Names one of a plan's allocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mem(pub(crate) usize);

/// Names one of a plan's kernels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) index: usize,
    /// The work-items in each of its groups.
    pub(crate) group: usize,
}

impl Entry {
    /// The groups that give one work-item to each of `items`.
    pub(crate) fn groups(self, items: usize) -> usize {
        items.div_ceil(self.group)
    }
}

/// Rows of single-precision values, each padded with zeros to whole chunks. Nothing may write the
/// padding, so an allocation serves only one width.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Table {
    pub(crate) mem: Mem,
    pub(crate) width: usize,
    /// The most rows that it holds.
    pub(crate) rows: usize,
}

impl Table {
    pub(crate) fn stride(self) -> usize {
        self.width.next_multiple_of(CHUNK)
    }

    /// `Columns` of common.h.
    pub(crate) fn columns(self, start: usize) -> [u32; 2] {
        [self.stride() as u32, start as u32]
    }
}

pub(crate) enum Content {
    Activations,
    KvCache,
    States,
    Floats(Vec<f32>),
    Bands(Arc<Packing>, Range<usize>),
}

pub(crate) struct Allocation {
    pub(crate) bytes: u64,
    pub(crate) content: Content,
}

pub(crate) type Stage = Box<dyn Fn(&Run<'_>) -> Result<()> + Send>;
pub(crate) type Shards = Vec<(Mem, Shard)>;
/// Allocations that have a part for each page or for each slot, with that part's bytes.
pub(crate) type Parts = Vec<(Mem, usize)>;

pub(crate) struct Plan {
    pub(crate) tuning: Tuning,
    pub(crate) capacity: Capacity,
    pub(crate) allocations: Vec<Allocation>,
    pub(crate) kernels: Vec<(Variant, &'static str)>,
    pub(crate) stages: Vec<Stage>,
    /// The first of the draft pass's stages.
    pub(crate) draft_stage: usize,
    pub(crate) pages: Parts,
    pub(crate) slots: Parts,
    /// Where each step's table goes.
    pub(crate) step: Mem,
    buffers: Vec<Table>,
    scratch: HashMap<(&'static str, Vec<usize>), Mem>,
    caches: HashMap<[usize; 2], [Mem; 2]>,
    weights: HashMap<(Vec<MatrixId>, usize, usize), Shards>,
}

impl Plan {
    /// A plan that has the program's buffers, and nothing of its ops yet.
    pub(crate) fn new(program: &Program, capacity: &Capacity, tuning: Tuning) -> Self {
        let mut plan = Self {
            tuning,
            capacity: *capacity,
            allocations: Vec::new(),
            kernels: Vec::new(),
            stages: Vec::new(),
            draft_stage: 0,
            pages: Vec::new(),
            slots: Vec::new(),
            step: Mem(0),
            buffers: Vec::new(),
            scratch: HashMap::new(),
            caches: HashMap::new(),
            weights: HashMap::new(),
        };
        plan.step = plan.allocate(Content::Activations, &[4, step::most_words(capacity)]);
        for shape in program.buffers() {
            let (width, rows) = (shape.width, capacity.rows(shape.rows));
            let mem =
                plan.allocate(Content::Activations, &[4, rows, width.next_multiple_of(CHUNK)]);
            plan.buffers.push(Table { mem, width, rows });
        }
        plan
    }

    pub(crate) fn bytes(&self) -> u64 {
        // Drivers hand out whole pages.
        let pages = self.allocations.iter().map(|allocation| allocation.bytes.div_ceil(4096));
        pages.fold(0, u64::saturating_add).saturating_mul(4096)
    }

    pub(crate) fn buffer(&self, buffer: Buffer) -> Table {
        self.buffers[buffer.index()]
    }

    /// Memory whose bytes are the product of `sizes`, and are zero unless `content` gives them.
    pub(crate) fn allocate(&mut self, content: Content, sizes: &[usize]) -> Mem {
        self.allocations.push(Allocation { bytes: product(sizes), content });
        Mem(self.allocations.len() - 1)
    }

    /// A vector, padded like a row.
    pub(crate) fn floats(&mut self, values: &[f32]) -> Mem {
        let stride = values.len().next_multiple_of(CHUNK);
        self.allocate(Content::Floats(values.to_vec()), &[4, stride])
    }

    /// Memory that all ops share which ask for the same `purpose` and `shape`.
    pub(crate) fn scratch(
        &mut self,
        purpose: &'static str,
        shape: &[usize],
        sizes: &[usize],
    ) -> Mem {
        let mem = match self.scratch.get(&(purpose, shape.to_vec())) {
            Some(&mem) => mem,
            None => self.allocate(Content::Activations, sizes),
        };
        self.scratch.insert((purpose, shape.to_vec()), mem);
        self.allocations[mem.0].bytes = self.allocations[mem.0].bytes.max(product(sizes));
        mem
    }

    pub(crate) fn scratch_table(
        &mut self,
        purpose: &'static str,
        rows: usize,
        width: usize,
    ) -> Table {
        let mem = self.scratch(purpose, &[width], &[4, rows, width.next_multiple_of(CHUNK)]);
        Table { mem, width, rows }
    }

    /// Memory with `bytes` for each state slot.
    pub(crate) fn per_slot(&mut self, bytes: usize) -> Mem {
        let mem = self.allocate(Content::States, &[self.capacity.slots, bytes]);
        self.slots.extend((bytes > 0).then_some((mem, bytes)));
        mem
    }

    /// Keys and values with `bytes` for each page, of the heads from `first_head` of the op `owner`.
    pub(crate) fn cache(&mut self, owner: usize, first_head: usize, bytes: [usize; 2]) -> [Mem; 2] {
        if let Some(&sides) = self.caches.get(&[owner, first_head]) {
            return sides;
        }
        let sides =
            bytes.map(|bytes| self.allocate(Content::KvCache, &[self.capacity.pages, bytes]));
        self.pages.extend(sides.into_iter().zip(bytes));
        self.caches.insert([owner, first_head], sides);
        sides
    }

    /// Cuts `count` things of `bytes` each into the fewest runs that the device can allocate.
    pub(crate) fn split(&self, count: usize, bytes: u64) -> Vec<Range<usize>> {
        let most = (self.tuning.max_allocation / bytes.max(1)).max(1) as usize;
        let each = count.div_ceil(count.div_ceil(most));
        (0..count).step_by(each).map(|start| start..count.min(start + each)).collect()
    }

    /// The allocations of a packed matrix, which is stored once however many ops use it.
    pub(crate) fn weights(&mut self, packing: &Arc<Packing>) -> Shards {
        if let Some(shards) = self.weights.get(&packing.key()) {
            return shards.clone();
        }
        let runs = self.split(packing.bands(), packing.band_bytes() as u64);
        let allocate = |bands: Range<usize>| {
            let (shard, sizes) = (packing.shard(&bands), [bands.len(), packing.band_bytes()]);
            (self.allocate(Content::Bands(packing.clone(), bands), &sizes), shard)
        };
        let shards: Shards = runs.into_iter().map(allocate).collect();
        self.weights.insert(packing.key(), shards.clone());
        shards
    }

    pub(crate) fn variant(&self, unit: &'static Unit, group: usize) -> Variant {
        Variant::new(unit, group.min(self.tuning.group), &self.tuning)
    }

    pub(crate) fn kernel(&mut self, variant: &Variant, name: &'static str) -> Entry {
        let same = |other: &(Variant, &str)| other.1 == name && other.0.key() == variant.key();
        let index = self.kernels.iter().position(same).unwrap_or_else(|| {
            self.kernels.push((variant.clone(), name));
            self.kernels.len() - 1
        });
        Entry { index, group: variant.group }
    }

    /// Adds to what each step does.
    pub(crate) fn then(&mut self, stage: impl Fn(&Run<'_>) -> Result<()> + Send + 'static) {
        self.stages.push(Box::new(stage));
    }
}

/// OpenCL has no empty allocations.
pub(crate) fn product(sizes: &[usize]) -> u64 {
    sizes.iter().fold(1, |bytes: u64, &size| bytes.saturating_mul(size as u64)).max(4)
}
