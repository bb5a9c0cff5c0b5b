//! Pinned host memory for the pages and slots that the card has no room for.

use std::sync::Arc;

use ninfer_program::{Direction, Stored, SwapSpace, Transfer};

use crate::CudaError;
use crate::driver::{Context, HostMemory, Ptr, Stream};
use crate::loader::Loader;
use crate::lowered::Lowered;

/// One cache's pages, or the slots, on the card.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pool {
    pub(crate) start: Ptr,
    /// Of one page or slot.
    pub(crate) bytes: usize,
}

impl Pool {
    pub(crate) fn new(loader: &mut Loader, count: usize, bytes: usize) -> Self {
        Self { start: loader.alloc(count.saturating_mul(bytes)), bytes }
    }

    pub(crate) fn at(self, number: u32) -> Ptr {
        self.start.offset(number as usize * self.bytes)
    }
}

/// The host holds one pool after another, as the card does, so that neighbours move in one copy.
#[derive(Default)]
pub(crate) struct HostPlaces {
    pub(crate) granted: SwapSpace,
    memory: Option<HostMemory>,
}

/// Each pool, with what it holds and its number of places on the host.
fn pools(lowered: &Lowered, places: SwapSpace) -> impl Iterator<Item = (Pool, Stored, usize)> {
    let caches = lowered.caches.values().map(move |&pool| (pool, Stored::Page, places.pages));
    caches.chain([(lowered.slots.pool, Stored::Slot, places.slots)])
}

impl HostPlaces {
    /// Asks for less and less, until the system pins it.
    pub(crate) fn reserve(context: &Arc<Context>, lowered: &Lowered, wanted: SwapSpace) -> Self {
        let mut granted = wanted;
        loop {
            let sizes =
                pools(lowered, granted).map(|(pool, _, count)| pool.bytes.saturating_mul(count));
            let bytes = sizes.fold(0, usize::saturating_add);
            if bytes == 0 {
                return Self { granted, memory: None };
            }
            if let memory @ Some(_) = HostMemory::pinned(context, bytes.div_ceil(4)) {
                return Self { granted, memory };
            }
            granted = SwapSpace { pages: granted.pages / 2, slots: granted.slots / 2 };
        }
    }

    /// Enqueues transfers that are in range. The next step runs after them.
    pub(crate) fn transfer(
        &mut self,
        stream: &Stream,
        lowered: &Lowered,
        transfers: &[Transfer],
    ) -> Result<(), CudaError> {
        let Some(memory) = &mut self.memory else { return Ok(()) };
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(memory.words());
        let follows = |a: &Transfer, b: &Transfer| {
            *b == Transfer { device: a.device.wrapping_add(1), host: a.host.wrapping_add(1), ..*a }
        };
        for (pool, stored, count) in pools(lowered, self.granted) {
            let places;
            (places, rest) = rest.split_at_mut(count * pool.bytes);
            let held = |run: &&[Transfer]| run[0].stored == stored && pool.bytes > 0;
            for run in transfers.chunk_by(follows).filter(held) {
                let host =
                    &mut places[run[0].host as usize * pool.bytes..][..run.len() * pool.bytes];
                let device = pool.at(run[0].device);
                // SAFETY: only this stream touches the places, and the executor waits for it before
                // it frees them.
                unsafe {
                    match run[0].direction {
                        Direction::Out => stream.start_download(host, device)?,
                        Direction::In => stream.start_upload(device, host)?,
                    }
                }
            }
        }
        Ok(())
    }
}
