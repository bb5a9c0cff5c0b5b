//! What loading a program will allocate and compile, and what each step will launch.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Buffer, Capacity, Columns, Error, Program, Stored, SwapBytes};

use crate::launch::{KernelId, Launcher, MemoryId};
use crate::packing::{CHUNK, PackingKey, Shard, WeightPacking};
use crate::step::StepTable;
use crate::{Device, Kernel, Queue, Tuning};

/// Rows of single-precision values, each padded with zeros to whole chunks. The padding must stay
/// zero, so an allocation serves only one width.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceRows {
    pub(crate) memory: MemoryId,
    pub(crate) width: usize,
    /// The most rows that it holds.
    pub(crate) rows: usize,
}

/// The kernels' `Columns`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ColumnOffsets {
    stride: u32,
    start: u32,
}

impl DeviceRows {
    pub(crate) fn stride(self) -> usize {
        self.width.next_multiple_of(CHUNK)
    }

    pub(crate) fn columns(self, start: usize) -> ColumnOffsets {
        ColumnOffsets { stride: self.stride() as u32, start: start as u32 }
    }

    /// Queues a write of the rows from `first` on, from a copy that is padded as on the device.
    pub(crate) fn write<'a>(
        self,
        queue: &mut dyn Queue,
        first: usize,
        rows: impl ExactSizeIterator<Item = &'a [f32]>,
    ) -> Result<(), Error> {
        let mut words = vec![0; rows.len() * self.stride()];
        for (to, row) in words.chunks_exact_mut(self.stride()).zip(rows) {
            to[..self.width].copy_from_slice(bytemuck::cast_slice(row));
        }
        if words.is_empty() {
            return Ok(());
        }
        queue.write(self.memory, 4 * first * self.stride(), words)
    }
}

pub(crate) enum Content {
    Activations,
    KvCache,
    States,
    Floats(Vec<f32>),
    /// Some row blocks of a packed matrix.
    Weights(Arc<WeightPacking>, Range<usize>),
}

/// A piece of the device's memory.
pub struct Allocation {
    /// A multiple of 16, from 32 up.
    pub bytes: u64,
    pub(crate) content: Content,
}

impl Allocation {
    pub(crate) fn is_cache(&self) -> bool {
        matches!(self.content, Content::KvCache | Content::States)
    }

    /// Whether kernels only read it.
    pub fn is_constant(&self) -> bool {
        matches!(self.content, Content::Floats(_) | Content::Weights(..))
    }
}

/// An allocation with an equal part for each page, or for each slot.
#[derive(Clone, Copy)]
pub(crate) struct CachePool {
    stored: Stored,
    pub(crate) memory: MemoryId,
    /// Of one part.
    pub(crate) bytes: usize,
}

impl CachePool {
    /// The byte where a page's or a slot's part begins.
    pub(crate) fn start(self, number: u32) -> usize {
        number as usize * self.bytes
    }
}

/// All that a page number and a slot number stand for.
#[derive(Default)]
pub(crate) struct CachePools(Vec<CachePool>);

impl CachePools {
    pub(crate) fn of(&self, stored: Stored) -> impl Iterator<Item = &CachePool> {
        self.0.iter().filter(move |pool| pool.stored == stored)
    }

    /// The size of one page of each kind, and of one slot.
    pub(crate) fn bytes(&self) -> SwapBytes {
        let sum = |stored| self.of(stored).map(|pool| pool.bytes as u64).sum();
        SwapBytes {
            page: sum(Stored::Page),
            window_page: sum(Stored::WindowPage),
            slot: sum(Stored::Slot),
        }
    }
}

/// Queues a part of each step.
pub(crate) type Enqueue = Box<dyn Fn(&mut Launcher, &StepTable<'_>) -> Result<(), Error> + Send>;

pub(crate) struct DevicePlan<'a> {
    pub(crate) device: &'a dyn Device,
    pub(crate) tuning: Tuning,
    pub(crate) capacity: Capacity,
    pub(crate) allocations: Vec<Allocation>,
    pub(crate) kernels: Vec<Kernel>,
    /// Those of the pass that is being planned.
    pub(crate) enqueues: Vec<Enqueue>,
    pub(crate) pools: CachePools,
    pub(crate) step_table: MemoryId,
    pub(crate) buffers: Vec<DeviceRows>,
    /// By purpose and shape.
    scratch: HashMap<(&'static str, Vec<usize>), MemoryId>,
    /// Keys and values, by the op that owns them and their first KV head.
    caches: HashMap<(usize, usize), [MemoryId; 2]>,
    weights: HashMap<PackingKey, Vec<(MemoryId, Shard)>>,
}

impl<'a> DevicePlan<'a> {
    /// A plan that has the program's buffers, and nothing of its ops yet.
    pub(crate) fn new(device: &'a dyn Device, program: &Program, capacity: &Capacity) -> Self {
        let table_bytes = product(&[4, StepTable::most_words(capacity)]);
        let mut plan = Self {
            device,
            tuning: device.tuning(),
            capacity: *capacity,
            allocations: vec![Allocation { bytes: table_bytes, content: Content::Activations }],
            kernels: Vec::new(),
            enqueues: Vec::new(),
            pools: CachePools::default(),
            step_table: MemoryId(0),
            buffers: Vec::new(),
            scratch: HashMap::new(),
            caches: HashMap::new(),
            weights: HashMap::new(),
        };
        for shape in program.buffers() {
            let rows = capacity.rows(shape.rows);
            let stride = shape.width.next_multiple_of(CHUNK);
            let memory = plan.allocate(Content::Activations, &[4, rows, stride]);
            plan.buffers.push(DeviceRows { memory, width: shape.width, rows });
        }
        plan
    }

    pub(crate) fn buffer(&self, buffer: Buffer) -> DeviceRows {
        self.buffers[buffer.index()]
    }

    /// The allocation that holds some columns, and where they are in it.
    pub(crate) fn columns(&self, part: Columns) -> (MemoryId, ColumnOffsets) {
        let rows = self.buffer(part.buffer);
        (rows.memory, rows.columns(part.start))
    }

    /// Memory whose bytes are the product of `sizes`, and are zero unless `content` gives them.
    fn allocate(&mut self, content: Content, sizes: &[usize]) -> MemoryId {
        self.allocations.push(Allocation { bytes: product(sizes), content });
        MemoryId(self.allocations.len() - 1)
    }

    /// A vector, padded like a row.
    pub(crate) fn floats(&mut self, values: &[f32]) -> MemoryId {
        let stride = values.len().next_multiple_of(CHUNK);
        self.allocate(Content::Floats(values.to_vec()), &[4, stride])
    }

    /// Memory that all ops share which ask for the same `purpose` and `shape`. Its bytes are the
    /// largest product of `sizes` that any of them gives.
    pub(crate) fn scratch(
        &mut self,
        purpose: &'static str,
        shape: &[usize],
        sizes: &[usize],
    ) -> MemoryId {
        let key = (purpose, shape.to_vec());
        if let Some(&memory) = self.scratch.get(&key) {
            let allocation = &mut self.allocations[memory.0];
            allocation.bytes = allocation.bytes.max(product(sizes));
            return memory;
        }
        let memory = self.allocate(Content::Activations, sizes);
        self.scratch.insert(key, memory);
        memory
    }

    pub(crate) fn scratch_rows(
        &mut self,
        purpose: &'static str,
        rows: usize,
        width: usize,
    ) -> DeviceRows {
        let memory = self.scratch(purpose, &[width], &[4, rows, width.next_multiple_of(CHUNK)]);
        DeviceRows { memory, width, rows }
    }

    /// Memory with `bytes` for each page of one kind, or for each slot.
    pub(crate) fn pool(&mut self, stored: Stored, bytes: usize) -> MemoryId {
        let content = if stored == Stored::Slot { Content::States } else { Content::KvCache };
        let memory = self.allocate(content, &[self.places(stored), bytes]);
        if bytes > 0 {
            self.pools.0.push(CachePool { stored, memory, bytes });
        }
        memory
    }

    pub(crate) fn places(&self, stored: Stored) -> usize {
        match stored {
            Stored::Page => self.capacity.pages,
            Stored::WindowPage => self.capacity.window_pages,
            Stored::Slot => self.capacity.slots,
        }
    }

    /// Keys and values with `bytes` for each page, of the heads from `first_head` of the op `owner`.
    pub(crate) fn kv_cache(
        &mut self,
        owner: usize,
        first_head: usize,
        stored: Stored,
        bytes: [usize; 2],
    ) -> [MemoryId; 2] {
        if let Some(&cache) = self.caches.get(&(owner, first_head)) {
            return cache;
        }
        let cache = bytes.map(|bytes| self.pool(stored, bytes));
        self.caches.insert((owner, first_head), cache);
        cache
    }

    /// Cuts `count` things of `bytes` each into the fewest runs that the device can allocate, each
    /// with `extra` bytes more.
    pub(crate) fn split(&self, count: usize, bytes: u64, extra: u64) -> Vec<Range<usize>> {
        let room = self.tuning.max_allocation.saturating_sub(extra);
        let most = (room / bytes.max(1)).max(1) as usize;
        let each = count.div_ceil(count.div_ceil(most));
        (0..count).step_by(each).map(|start| start..count.min(start + each)).collect()
    }

    /// The allocations of a packed matrix, which is stored once however many ops use it.
    pub(crate) fn weights(&mut self, packing: &Arc<WeightPacking>) -> Vec<(MemoryId, Shard)> {
        if let Some(shards) = self.weights.get(&packing.key()) {
            return shards.clone();
        }
        let mut shards = Vec::new();
        let block_bytes = packing.row_block_bytes() as u64;
        let codebook_bytes = packing.codebook().len() as u64;
        for row_blocks in self.split(packing.row_blocks(), block_bytes, codebook_bytes) {
            shards.push((MemoryId(self.allocations.len()), packing.shard(&row_blocks)));
            self.allocations.push(Allocation {
                bytes: row_blocks.len() as u64 * block_bytes + codebook_bytes,
                content: Content::Weights(packing.clone(), row_blocks),
            });
        }
        self.weights.insert(packing.key(), shards.clone());
        shards
    }

    pub(crate) fn kernel(&mut self, kernel: Kernel) -> KernelId {
        KernelId(self.kernels.iter().position(|&known| known == kernel).unwrap_or_else(|| {
            self.kernels.push(kernel);
            self.kernels.len() - 1
        }))
    }

    /// Adds to what each step of the pass queues.
    pub(crate) fn each_step(
        &mut self,
        enqueue: impl Fn(&mut Launcher, &StepTable<'_>) -> Result<(), Error> + Send + 'static,
    ) {
        self.enqueues.push(Box::new(enqueue));
    }
}

/// The product of `sizes`, in whole vectors of four words and at least two: no API has empty
/// allocations, and a kernel may take one of a single vector for a buffer that is left out.
pub(crate) fn product(sizes: &[usize]) -> u64 {
    let bytes = sizes.iter().fold(1, |bytes: u64, &size| bytes.saturating_mul(size as u64));
    bytes.div_ceil(16).max(2).saturating_mul(16)
}
