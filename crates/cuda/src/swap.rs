//! Pinned host memory for the pages and slots that the card has no room for.

use std::sync::Arc;

use ninfer_program::{Direction, Stored, SwapBytes, SwapSpace, Transfer};

use crate::CudaError;
use crate::driver::{CudaStream, HostBuffer};
use crate::pool::DevicePool;

/// The host holds one pool after another, as the card does, so that neighbours move in one copy.
pub(crate) struct HostSwap {
    /// Each pool on the card, with what it holds.
    pools: Vec<(Stored, DevicePool)>,
    granted: SwapSpace,
    memory: Option<HostBuffer>,
}

fn places(space: SwapSpace, stored: Stored) -> usize {
    match stored {
        Stored::Page => space.pages,
        Stored::Slot => space.slots,
    }
}

/// Whether `next` is the same kind of copy as `transfer`, of the place after it on both sides.
fn continues(transfer: &Transfer, next: &Transfer) -> bool {
    let device = transfer.device.wrapping_add(1);
    let host = transfer.host.wrapping_add(1);
    *next == Transfer { device, host, ..*transfer }
}

impl HostSwap {
    /// It has no places until [`reserve`](Self::reserve).
    pub(crate) fn new(caches: impl Iterator<Item = DevicePool>, slots: DevicePool) -> Self {
        let mut pools: Vec<_> = caches.map(|cache| (Stored::Page, cache)).collect();
        if slots.bytes > 0 {
            pools.push((Stored::Slot, slots));
        }
        Self { pools, granted: SwapSpace::default(), memory: None }
    }

    pub(crate) fn granted(&self) -> SwapSpace {
        self.granted
    }

    pub(crate) fn place_bytes(&self) -> SwapBytes {
        SwapBytes {
            page: self.total_bytes(SwapSpace { pages: 1, slots: 0 }) as u64,
            slot: self.total_bytes(SwapSpace { pages: 0, slots: 1 }) as u64,
        }
    }

    fn total_bytes(&self, space: SwapSpace) -> usize {
        self.pools
            .iter()
            .map(|&(stored, pool)| pool.bytes.saturating_mul(places(space, stored)))
            .fold(0, usize::saturating_add)
    }

    /// Replaces the places. It halves the request until the system pins it.
    pub(crate) fn reserve(&mut self, stream: &Arc<CudaStream>, wanted: SwapSpace) {
        // The old places go first, since the system may not pin both.
        self.memory = None;
        self.granted = wanted;
        loop {
            let bytes = self.total_bytes(self.granted);
            if bytes == 0 {
                return;
            }
            self.memory = HostBuffer::pinned(stream, bytes.div_ceil(4));
            if self.memory.is_some() {
                return;
            }
            self.granted.pages /= 2;
            self.granted.slots /= 2;
        }
    }

    /// Enqueues transfers that are in range, after any step in flight and before the next.
    pub(crate) fn transfer(&mut self, transfers: &[Transfer]) -> Result<(), CudaError> {
        let Some(memory) = &mut self.memory else { return Ok(()) };
        let mut pool_start = 0;
        for &(stored, pool) in &self.pools {
            for run in transfers.chunk_by(continues).filter(|run| run[0].stored == stored) {
                let start = pool_start + run[0].host as usize * pool.bytes;
                let host = start..start + run.len() * pool.bytes;
                let device = pool.at(run[0].device);
                match run[0].direction {
                    Direction::Out => memory.start_download(host, device)?,
                    Direction::In => memory.start_upload(host, device)?,
                }
            }
            pool_start += places(self.granted, stored) * pool.bytes;
        }
        Ok(())
    }
}
