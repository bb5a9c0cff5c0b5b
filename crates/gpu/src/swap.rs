//! Host memory for the pages and slots of a device that has memory of its own.

use ninfer_program::{Direction, Error, Stored, SwapBytes, SwapSpace, Transfer};

use crate::plan::CachePools;
use crate::{Queue, Read};

/// Each place takes its memory when it is first used.
#[derive(Default)]
pub(crate) struct SwapPlaces {
    pages: Vec<Vec<u8>>,
    window_pages: Vec<Vec<u8>>,
    slots: Vec<Vec<u8>>,
}

impl SwapPlaces {
    /// As many of the `wanted` places as `room` bytes hold, in the same proportion.
    pub(crate) fn new(wanted: SwapSpace, bytes: SwapBytes, room: u64) -> Self {
        let size =
            |count: usize, each: u64| count as f64 * (each + size_of::<Vec<u8>>() as u64) as f64;
        let needed = size(wanted.pages, bytes.page)
            + size(wanted.window_pages, bytes.window_page)
            + size(wanted.slots, bytes.slot);
        let share = (room as f64 / needed).min(1.0);
        let places = |count: usize| vec![Vec::new(); (count as f64 * share) as usize];
        Self {
            pages: places(wanted.pages),
            window_pages: places(wanted.window_pages),
            slots: places(wanted.slots),
        }
    }

    pub(crate) fn reserved(&self) -> SwapSpace {
        SwapSpace {
            pages: self.pages.len(),
            window_pages: self.window_pages.len(),
            slots: self.slots.len(),
        }
    }

    /// The device never holds a pointer to a place.
    pub(crate) fn copy(
        &mut self,
        transfer: &Transfer,
        pools: &CachePools,
        queue: &mut dyn Queue,
    ) -> Result<(), Error> {
        let places = match transfer.stored {
            Stored::Page => &mut self.pages,
            Stored::WindowPage => &mut self.window_pages,
            Stored::Slot => &mut self.slots,
        };
        let place = &mut places[transfer.host as usize];
        place.resize(pools.of(transfer.stored).map(|pool| pool.bytes).sum(), 0);
        let mut rest = &mut place[..];
        let mut parts = Vec::new();
        for pool in pools.of(transfer.stored) {
            let into = rest.split_off_mut(..pool.bytes).expect("the place has room for each pool");
            parts.push(Read { memory: pool.memory, start: pool.start(transfer.device), into });
        }
        match transfer.direction {
            Direction::Out => queue.read(&mut parts),
            Direction::In => {
                parts.iter().try_for_each(|part| queue.upload(part.memory, part.start, part.into))
            }
        }
    }
}
