//! Host memory for the pages and slots of a device that has memory of its own.

use ninfer_program::{Direction, Stored, SwapSpace, Transfer};

use crate::device::Memory;
use crate::error::Result;
use crate::plan::Parts;
use crate::queue::Queue;

/// Each place takes its memory when it is first used.
#[derive(Default)]
pub(crate) struct Places {
    pages: Vec<Vec<u8>>,
    slots: Vec<Vec<u8>>,
}

pub(crate) fn bytes(parts: &Parts) -> usize {
    parts.iter().map(|&(_, bytes)| bytes).sum()
}

impl Places {
    /// As many of the `wanted` places as `room` bytes hold, in the same proportion.
    pub(crate) fn new(wanted: SwapSpace, [pages, slots]: [&Parts; 2], room: u64) -> Self {
        let size =
            |count: usize, parts| count as f64 * (bytes(parts) + size_of::<Vec<u8>>()) as f64;
        let needed = size(wanted.pages, pages) + size(wanted.slots, slots);
        let share = (room as f64 / needed).min(1.0);
        let places = |count: usize| vec![Vec::new(); (count as f64 * share) as usize];
        Self { pages: places(wanted.pages), slots: places(wanted.slots) }
    }

    pub(crate) fn reserved(&self) -> SwapSpace {
        SwapSpace { pages: self.pages.len(), slots: self.slots.len() }
    }

    pub(crate) fn copy(
        &mut self,
        transfer: &Transfer,
        [pages, slots]: [&Parts; 2],
        queue: &Queue,
        memory: &[Memory],
    ) -> Result<()> {
        let (places, parts) = match transfer.stored {
            Stored::Page => (&mut self.pages, pages),
            Stored::Slot => (&mut self.slots, slots),
        };
        let place = &mut places[transfer.host as usize];
        place.resize(bytes(parts), 0);
        let mut rest = place.as_mut_slice();
        for &(mem, bytes) in parts {
            let (part, start);
            ((part, rest), start) = (rest.split_at_mut(bytes), transfer.device as usize * bytes);
            match transfer.direction {
                Direction::Out => queue.read(&memory[mem.0], start, part)?,
                Direction::In => queue.write(&memory[mem.0], start, part)?,
            }
        }
        Ok(())
    }
}
