//! What a back end provides.

use ninfer_program::Error;
use ninfer_weights::Format;

use crate::{Allocation, Argument, GemmShape, HeadShape, Kernel, MemoryId, Tile};

/// The figures of a device that launches depend on.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The work-items in a group, where a [`Kernel`] says nothing else: a power of two, from 64 up.
    pub group: usize,
    /// About how many groups of that size keep the device busy.
    pub busy_groups: usize,
    /// The bytes of the largest allocation.
    pub max_allocation: u64,
    /// About the most multiplications that are sent to the device at once. A GPU that draws the
    /// desktop is reset if they take too long.
    pub launch_work: u64,
    /// Whether pages and slots can be swapped out to the host's memory.
    pub swaps: bool,
}

impl Tuning {
    /// The most that `max_allocation` may be, since kernels address an allocation with 32 bits.
    pub const LARGEST_ALLOCATION: u64 = 1 << 31;

    /// The groups that give one work-item to each of `items`.
    pub(crate) fn groups(&self, items: usize) -> usize {
        items.div_ceil(self.group)
    }
}

/// Devices' names after the numbers that `--device` takes, for messages.
pub fn numbered(names: &[String]) -> String {
    let entries = names.iter().enumerate().map(|(index, name)| format!("{index} ({name})"));
    entries.collect::<Vec<_>>().join(", ")
}

/// An open device.
pub trait Device {
    /// For messages.
    fn name(&self) -> &str;

    /// Its figures.
    fn tuning(&self) -> Tuning;

    /// The tiles that can multiply by each of `formats`, lowest first. The first has one row, and the
    /// last serves any number.
    fn tiles(&self, formats: &[Format]) -> &'static [Tile];

    /// How to multiply one of those tiles by a matrix whose rows have this many chunks.
    fn gemm_shape(&self, tile: Tile, format: Format, chunks: usize) -> GemmShape;

    /// The queries in the tile of attention that spans with many of them get, if there is one.
    fn long_query_tile(&self, _heads: HeadShape) -> Option<usize> {
        None
    }

    /// An upper bound on the memory that [`open_queue`](Self::open_queue) takes.
    fn footprint(&self, allocations: &[Allocation]) -> u64;

    /// Compiles the kernels and makes the allocations, which hold zeros. The queue names each by its
    /// place in these lists.
    fn open_queue(
        &self,
        kernels: &[Kernel],
        allocations: &[Allocation],
    ) -> Result<Box<dyn Queue>, Error>;
}

/// Bytes that are wanted on the host.
pub struct Read<'a> {
    /// Where they are.
    pub memory: MemoryId,
    /// The first of them.
    pub start: usize,
    /// Where they go.
    pub into: &'a mut [u8],
}

/// A plan's kernels and allocations on a device, which does everything in the order of the calls.
/// Each range of bytes is made of whole words. Dropping it waits for the device.
pub trait Queue: Send + Sync {
    /// Writes `bytes` from `start` on. It may wait for the device, and threads may call it together.
    fn upload(&self, memory: MemoryId, start: usize, bytes: &[u8]) -> Result<(), Error>;

    /// Writes `words` from byte `start` on, and does not wait.
    fn write(&mut self, memory: MemoryId, start: usize, words: Vec<u32>) -> Result<(), Error>;

    /// Queues a kernel. No number of groups is zero.
    ///
    /// # Safety
    ///
    /// The arguments must be the kernel's, and hold all that this many groups will touch.
    unsafe fn launch(
        &mut self,
        kernel: usize,
        groups: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<(), Error>;

    /// Queues a copy between two parts of an allocation, which do not overlap.
    fn copy(&mut self, memory: MemoryId, from: usize, to: usize, bytes: usize)
    -> Result<(), Error>;

    /// Waits for all that is queued, and reads.
    fn read(&mut self, reads: &mut [Read<'_>]) -> Result<(), Error>;

    /// Has the device start on what is queued.
    fn flush(&mut self) -> Result<(), Error>;

    /// Waits for all that is queued.
    fn finish(&mut self) -> Result<(), Error>;
}
