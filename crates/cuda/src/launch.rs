//! The shape of one kernel launch, and the facts about the card that choose it.

use ninfer_plan::Capabilities;

use crate::families::Families;

/// What ops know of the card.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Card {
    /// What the kernels were compiled to use.
    pub(crate) capabilities: Capabilities,
    pub(crate) multiprocessors: u32,
    /// The most shared memory that a block may have.
    pub(crate) shared_bytes: u32,
    /// Those that ops may use.
    pub(crate) families: Families,
}

#[cfg(test)]
impl Card {
    pub(crate) fn portable(sm: &str, multiprocessors: u32, shared_bytes: u32) -> Self {
        let capabilities = crate::packages::TABLE.arch(sm).unwrap().arch.capabilities;
        Self { capabilities, multiprocessors, shared_bytes, families: Families::default() }
    }
}

/// A grid of one-dimensional blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    pub(crate) grid: [u32; 3],
    pub(crate) threads: u32,
    pub(crate) shared: u32,
}

impl Launch {
    pub(crate) fn new(grid: [u32; 3], threads: u32) -> Self {
        Self { grid, threads, shared: 0 }
    }

    /// Gives each block dynamic shared memory.
    pub(crate) fn shared(self, bytes: u32) -> Self {
        Self { shared: bytes, ..self }
    }
}
