//! Where a plan's allocations lie in the device's buffers.

use ninfer_gpu::Allocation;

/// wgpu's allocator puts buffers up to this size into blocks of this size, and gives others their own.
pub(crate) const BLOCK_BYTES: u64 = 4 << 20;
/// A driver hands out memory in pages of up to this size.
const PAGE_BYTES: u64 = 2 << 20;
/// No API asks for more of a binding's start.
const ALIGNMENT: u64 = 256;
/// Constants share buffers of up to this size. Larger ones are harder for a driver to place.
const SHARED_BUFFER_BYTES: u64 = 256 << 20;

/// One allocation.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) buffer: usize,
    pub(crate) start: u64,
    pub(crate) bytes: u64,
}

pub(crate) struct MemoryLayout {
    /// The size of each buffer.
    pub(crate) buffers: Vec<u64>,
    pub(crate) places: Vec<Place>,
}

impl MemoryLayout {
    /// Constants share buffers, since drivers limit the number of allocations and round each up.
    /// Nothing else can: wgpu lets no kernel write a buffer that it also has only for reading.
    pub(crate) fn new(allocations: &[Allocation], max_buffer: u64) -> Self {
        let most = SHARED_BUFFER_BYTES.min(max_buffer);
        let mut buffers: Vec<u64> = Vec::new();
        let mut filling = None;
        let mut places = Vec::new();
        for allocation in allocations {
            let bytes = allocation.bytes;
            let has_room =
                |&buffer: &usize| buffers[buffer].next_multiple_of(ALIGNMENT) + bytes <= most;
            let shares = allocation.is_constant() && bytes <= most;
            let buffer =
                filling.filter(|buffer| shares && has_room(buffer)).unwrap_or(buffers.len());
            if buffer == buffers.len() {
                buffers.push(0);
            }
            if shares {
                filling = Some(buffer);
            }
            let start = buffers[buffer].next_multiple_of(ALIGNMENT);
            buffers[buffer] = start + bytes;
            places.push(Place { buffer, start, bytes });
        }
        Self { buffers, places }
    }

    /// An upper bound on what the buffers take of the device. It never falls as one grows.
    pub(crate) fn footprint(&self) -> u64 {
        let taken = |&bytes: &u64| {
            if bytes > BLOCK_BYTES {
                return bytes.div_ceil(PAGE_BYTES).saturating_mul(PAGE_BYTES);
            }
            // A block is left only for a buffer that it has no room for.
            (2 * bytes.next_multiple_of(ALIGNMENT)).min(BLOCK_BYTES)
        };
        self.buffers.iter().map(taken).fold(BLOCK_BYTES, u64::saturating_add)
    }
}
